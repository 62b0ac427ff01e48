"""`streamrl retire`."""

from pathlib import Path

from streamrl.cli.reporting import open_store
from streamrl.cli.terminal import one_line, say
from streamrl.errors import FatalError
from streamrl.run_folder import RunFolder
from streamrl.store import history, jobs, runs, training


def retire(path: Path, prompt_id: str, number: int, reason: str) -> None:
    with open_store(RunFolder(path)).transaction(write=True) as tx:
        runs.hold_still(tx)
        if (latest := history.lock_latest(tx, prompt_id)) is None:
            raise FatalError(f"the run has no revision of a prompt {prompt_id}; `streamrl lineage {path}` lists them")
        revision = history.revision_at(tx, prompt_id, latest)
        in_force = {each.revision: each for each in revision.constraints}
        if number not in in_force:
            others = f"choose from {', '.join(map(str, in_force))}" if in_force else "the prompt has none"
            raise FatalError(f"no constraint from revision {number} is in force; {others}")
        retired = revision.retire(in_force[number], reason)
        step = max(training.version(tx) + 1, jobs.next_open_step(tx, prompt_id))
        history.add_revision(tx, retired, step, None)
    say(f"Revision {retired.number} of {prompt_id}, from step {step}: {one_line(retired.messages[-1].content, 1000)}")

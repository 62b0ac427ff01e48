"""`streamrl data add`."""

from functools import partial
from pathlib import Path

from streamrl.cli.reporting import open_store
from streamrl.cli.terminal import say
from streamrl.config_files import from_values
from streamrl.data import select_prompts
from streamrl.errors import FatalError
from streamrl.limits import prompt_fits
from streamrl.plan import Plan
from streamrl.run_folder import RunFolder
from streamrl.store import history, jobs, runs, training


def add_prompts(path: Path, file: Path) -> None:
    store = open_store(RunFolder(path))
    with store.transaction() as tx:
        config = from_values(runs.get(tx).config)
    offered = select_prompts(str(file), partial(prompt_fits, config), None, config.run.seed)

    with store.transaction(write=True) as tx:
        runs.hold_still(tx)
        tx.take_long()
        known = history.first_epochs(tx)
        for prompt in offered:
            if prompt.id in known and history.seed_messages(tx, prompt.id) != prompt.messages:
                raise FatalError(f"the run has another prompt with the id {prompt.id}; nothing was added")
        added = [prompt for prompt in offered if prompt.id not in known]
        plan, version = Plan(config, known), training.version(tx)
        # The learner plans one step beyond the one that it is publishing.
        furthest = max(version + 2 + config.train.max_lag + config.tutor.lead, jobs.last_step(tx))
        epoch = max(plan.epoch(min(furthest, plan.steps)) + 1, *known.values())
        history.add_prompts(tx, "train", added, epoch)
        grown = Plan(config, history.first_epochs(tx))
        runs.set_plan(tx, grown)

    say(f"Added {len(added)} prompts, from epoch {epoch} on; the run had {len(offered) - len(added)} already.")
    if added and grown.epoch(grown.steps) < epoch:
        say(f"The run ends before then. To train on them, run it with --set train.epochs={epoch} or more.")

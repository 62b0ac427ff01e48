"""`streamrl data add`."""

from dataclasses import replace
from pathlib import Path

from streamrl.cli.reporting import open_store
from streamrl.cli.terminal import say
from streamrl.config_files import data_source, from_values
from streamrl.data.configured import training_rules
from streamrl.data.forms import tidy
from streamrl.data.selection import Repeats, import_prompts
from streamrl.errors import FatalError
from streamrl.plan import Plan
from streamrl.run_folder import RunFolder
from streamrl.store import exports, history, jobs, runs, training


def add_prompts(path: Path, file: str | Path) -> None:
    store = open_store(RunFolder(path))
    with store.transaction() as tx:
        config = from_values(runs.get(tx).config)
        heldout = [each.prompt for each in exports.adapted_prompts(tx, "heldout", 0)]
        repeats = Repeats()
        for position, each in enumerate(exports.adapted_prompts(tx, "train", 0)):
            repeats.add(each.prompt, position)
    rules = replace(training_rules(config, heldout), limit=None)
    offered = [prompt for _, prompt in import_prompts(data_source(str(file), Path.cwd()), rules)]

    with store.transaction(write=True) as tx:
        runs.hold_still(tx)
        tx.take_long()
        known = history.first_epochs(tx)
        for prompt in offered:
            if prompt.id in known and tidy(history.seed_messages(tx, prompt.id)) != tidy(prompt.messages):
                raise FatalError(f"the run has another prompt with the id {prompt.id}; nothing was added")
        added = [prompt for prompt in offered if prompt.id not in known and repeats.first_like(prompt) is None]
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

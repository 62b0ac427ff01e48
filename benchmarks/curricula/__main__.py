"""Run a study, and print its table. FOLDER keeps finished runs, so use a new one after a change."""

import argparse
import asyncio
import json
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.curricula.arms import ARMS, after_mastery, heldout_score, run_arm
from benchmarks.curricula.pretraining import pretrain
from benchmarks.curricula.summary import plot, table
from benchmarks.curricula.tasks import TASKS

STUDIES = {"tiny": (list(ARMS), 5), "small": (["none", "pairwise"], 3)}


def kept(file, measure):
    if not file.exists():
        file.write_text(json.dumps(asyncio.run(measure())))
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    task, (arms, seeds), folder = TASKS[options.study], STUDIES[options.study], options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    model = task.settings.get("policy.model", str(folder / "model"))
    if "policy.model" not in task.settings and not Path(model).exists():
        pretrain(model)

    start, results = kept(folder / "start.json", partial(heldout_score, task, model)), {arm: [] for arm in arms}
    for seed, arm in product(range(seeds), arms):
        run = folder / f"{arm.replace(', ', '-').replace(' ', '-')}-{seed}"
        result = kept(run.with_suffix(".json"), partial(run_arm, task, model, arm, seed, run))
        results[arm].append(result | {"after_mastery": after_mastery(run)})
    print(table(start, results))
    plot(task, start, results).savefig(folder / f"study-{options.study}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()

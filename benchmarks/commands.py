"""Time the commands that read a run, on a made-up store of three epochs with 8 rollouts and 7 criteria a group.

Responses are 200 characters. Every prompt is examined in each epoch, and a third get a constraint in the second.
"""

import argparse
import resource
import subprocess
import time
from itertools import product
from pathlib import Path

from sqlalchemy import func, select

from streamrl.config_files import load_config
from streamrl.messages import Purpose, Stage, job_key
from streamrl.store import history, runs, schema
from streamrl.workers.run import open_run
from tests.commands import COMMAND
from tests.conftest import write_rows

TEXT = "word " * 40
RUBRIC = [{"criterion": f"Does the response do thing {number}?", "weight": 100} for number in range(7)]
NUMBERS = "(SELECT value AS n FROM json_each('[0,1,2,3,4,5,6,7]'))"


def make_run(folder, prompts):
    folder.mkdir(parents=True)
    rows = [{"id": f"p{number}", "prompt": f"{number} {TEXT * 8}", "rubric": RUBRIC} for number in range(prompts)]
    settings = [
        f"data.path={write_rows(folder / 'prompts.jsonl', rows)}",
        f"run.dir={folder}",
        "train.batch_prompts=32",
    ]
    run = open_run(load_config("quickstart", settings))
    figures = {each.name: 1 for each in schema.steps.c if each.name not in ("run_id", "created_at")}
    with run.store.transaction(write=True) as tx:
        for step in range(1, run.plan.steps + 1):
            keys = fill_step(tx, step, run.plan.epoch(step), run.plan.prompts(step))
            tx.insert(schema.steps, [figures | {"step": step, "trained_groups": len(keys)}])
            tx.insert(schema.batches, [{"step": step, "job_keys": keys, "planned": len(keys)}])
            tx.insert(schema.versions, [{"version": step, "folder": "pruned"}])
        for name, step in product(run.heldout, (0, run.plan.steps)):
            job = {"job_key": job_key(Purpose.EVALUATE, step, name), "purpose": Purpose.EVALUATE, "prompt_id": name}
            tx.insert(schema.jobs, [job | {"step": step, "stage": Stage.DONE, "reward_mean": 50}])
        tx.connection.exec_driver_sql(f"""
            INSERT INTO responses SELECT run_id, job_key, n, '{TEXT}', '{TEXT}', 40, 0, 50 FROM jobs, {NUMBERS}
            WHERE purpose = 'train' OR n < 2 ORDER BY job_key, n""")
        tx.connection.exec_driver_sql(f"""
            INSERT INTO verdicts SELECT run_id, job_key, response, n, 'Does it?', 100, 50, NULL, NULL
            FROM responses CROSS JOIN {NUMBERS} WHERE job_key LIKE 'train%' AND n < 7""")
        tx.update(schema.runs, {"state": runs.State.FINISHED})
        print(tx.value(select(func.count()).select_from(schema.verdicts)), "verdicts in", run.plan.steps, "steps")


def fill_step(tx, step, epoch, prompts):
    jobs, examinations = [], []
    for name in prompts:
        modified = int(name[1:]) % 3 == 0
        common = {"prompt_id": name, "step": step, "revision": int(modified and epoch > 2), "round": epoch}
        outcome = "modified" if modified and epoch == 2 else "declined"
        texts = dict.fromkeys(("reasoning", "response_a", "response_b"), TEXT)
        examinations.append(common | texts | {"job_key": job_key(Purpose.EXAMINE, step, name), "outcome": outcome})
        common |= {"epoch": epoch, "stage": Stage.DONE, "policy_version": step - 1, "constraints": 0}
        common |= dict.fromkeys(("reward_mean", "reward_std", "base_reward_mean", "base_reward_std"), 50)
        jobs.append(common | {"job_key": job_key(Purpose.EXAMINE, step, name), "purpose": Purpose.EXAMINE})
        common["revision"] = int(modified and epoch > 1)
        jobs.append(common | {"job_key": job_key(Purpose.TRAIN, step, name), "purpose": Purpose.TRAIN})
        if outcome == "modified":
            seed = history.revision_at(tx, name, 0)
            history.add_revision(tx, seed.append("Also, rhyme.", seed.rubric[:1]), step, step - 1)
    tx.insert(schema.jobs, jobs)
    tx.insert(schema.examinations, examinations)
    return [job_key(Purpose.TRAIN, step, name) for name in prompts]


def measure(*words):
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([*COMMAND, *map(str, words)], stdout=subprocess.DEVNULL, check=True)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(
        f"{wall:6.2f} s, {cpu:6.2f} s of CPU: {' '.join(each for each in words if isinstance(each, str))}", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Where the store is made, or found.")
    parser.add_argument("--prompts", type=int, default=40_000)
    options = parser.parse_args()
    if not (run := options.folder.resolve()).exists():
        make_run(run, options.prompts)
    (run / "adapted.jsonl").unlink(missing_ok=True)
    measure("--help")
    measure("status", run)
    measure("lineage", run)
    measure("lineage", run, "p3")
    measure("show", run, "p3")
    measure("report", run)
    measure("compare", Path(f"{run}@0"), run)
    measure("export", "data", run, run / "adapted.jsonl")
    measure("data", "check", run / "adapted.jsonl")
    measure("plan", "quickstart", "--gpus", "4", Path(f"--set=data.path={run / 'prompts.jsonl'}"))


if __name__ == "__main__":
    main()

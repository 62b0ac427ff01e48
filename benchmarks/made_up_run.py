"""A made-up finished run of a tiny model: three epochs, with 8 rollouts and 7 criteria a group.

Responses are 200 characters. Every prompt is examined in each epoch, and a third get a constraint in the second.
"""

import shutil
from itertools import product

from streamrl.config_files import load_config
from streamrl.learning.trainer import Trainer
from streamrl.messages import Purpose, Stage, job_key
from streamrl.store import history, runs, schema
from streamrl.workers.run import open_run
from tests import tiny
from tests.conftest import heldout_rows, write_rows
from tests.groups import ALONE

TEXT = "word " * 40
RUBRIC = [{"criterion": f"Does the response do thing {number}?", "weight": 100} for number in range(7)]
NUMBERS = "(" + " UNION ALL ".join(f"SELECT {number} AS n" for number in range(8)) + ") AS numbers"


def make_run(folder, prompts, store_url=""):
    """Its config is `run.toml` in the folder."""
    folder.mkdir(parents=True)
    rows = [{"id": f"p{number}", "prompt": f"{number} {TEXT * 8}", "rubric": RUBRIC} for number in range(prompts)]
    write_rows(folder / "prompts.jsonl", rows)
    write_rows(folder / "heldout.jsonl", heldout_rows(8))
    model = tiny.save_model(folder / "tiny", max_position_embeddings=16384)
    (folder / "run.toml").write_text(f"""
        run.dir = "."
        store.url = "{store_url}"
        data = {{path = "prompts.jsonl", heldout = "heldout.jsonl", max_prompt_tokens = 2048}}
        policy = {{model = "{model}", thinking = false}}
        judge = {{model = "{model}", kind = "logit", thinking = false, reason_chars = 10}}
        tutor = {{trigger = "random", share = 0.01, thinking = false, reason_chars = 10, max_tokens = 1000}}
        sampling.max_tokens = 8
    """)
    run = open_run(load_config(str(folder / "run.toml")))
    figures = {each.name: 1 for each in schema.steps.c if each.name not in ("run_id", "created_at")}
    with run.store.transaction(write=True) as tx:
        tx.take_long()
        if store_url:
            # Checking each row's foreign keys would take most of the time.
            tx.connection.exec_driver_sql("SET LOCAL session_replication_role = replica")
        for step in range(1, run.plan.steps + 1):
            keys = fill_step(tx, step, run.plan.epoch(step), run.plan.prompts(step))
            tx.insert(schema.steps, [figures | {"step": step, "trained_groups": len(keys)}])
            tx.insert(schema.batches, [{"step": step, "job_keys": keys, "planned": len(keys)}])
            tx.insert(schema.versions, [{"version": step, "folder": f"step{step}"}])
        for name, step in product(run.heldout, (0, run.plan.steps)):
            job = {"job_key": job_key(Purpose.EVALUATE, step, name), "purpose": Purpose.EVALUATE, "prompt_id": name}
            tx.insert(schema.jobs, [job | {"step": step, "stage": Stage.DONE, "reward_mean": 50}])
        tx.connection.exec_driver_sql(f"""
            INSERT INTO responses SELECT run_id, job_key, n, '{TEXT}', '{TEXT}', 40, false, 50 FROM jobs, {NUMBERS}
            WHERE purpose = 'train' OR n < 2 ORDER BY job_key, n""")
        tx.connection.exec_driver_sql(f"""
            INSERT INTO verdicts SELECT run_id, job_key, response, n, 'Does it?', 100, 50, NULL, NULL, 'judge'
            FROM responses CROSS JOIN {NUMBERS} WHERE substr(job_key, 1, 5) = 'train' AND n < 7""")
        tx.update(schema.runs, {"state": runs.State.FINISHED})
        tx.insert(schema.checkpoints, [{"step": run.plan.steps, "folder": "last"}])
    shutil.copytree(model, run.folder.weights.path / f"step{run.plan.steps}")
    (checkpoint := run.folder.checkpoints.path / "last").mkdir(parents=True)
    Trainer(run.config, ALONE).save(checkpoint)
    return run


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

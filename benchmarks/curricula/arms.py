"""One arm and seed: train through the Python API, then score the kept versions on the held-out prompts."""

import random
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from statistics import fmean

import msgspec

from streamrl import api
from streamrl.concurrency import all_of
from streamrl.config import ModelConfig
from streamrl.engines.base import Sampling
from streamrl.engines.local.engine import LocalEngine
from streamrl.rewards.judges import grade
from streamrl.seeds import derive_seed
from streamrl.tokenizer import load_tokenizer

HELDOUT_ANSWERS = 4


def both_flawless(case):
    """The rule that stands in for the examiner."""
    return all(reward == 100 for reward in case.rewards[:2])


def harder(task, how, case):
    new = task.another(case.revision.rubric, random.Random(case.seed))
    return new and getattr(case.revision, how)(new.criterion, [new])


PAIRWISE = {"tutor.trigger": both_flawless, "tutor.rollouts": 2}
# Each arm's settings, and the rollouts that its tutor spends on a prompt.
ARMS = {
    "none": ({"tutor.trigger": "none"}, 0),
    "pairwise": (PAIRWISE, 2),
    "always": ({"tutor.trigger": "always"}, 0),
    "random": ({"tutor.trigger": "random"}, 0),
    "variance": ({"tutor.trigger": "variance", "tutor.rollouts": 8}, 8),
    "pairwise, reset": (PAIRWISE, 2),
    "pairwise, lag 0": (PAIRWISE | {"train.max_lag": 0}, 2),
    "pairwise, free pairs": (PAIRWISE | {"tutor.evidence": "trained"}, 0),
    # A control: fixed prompts that are as hard as the held-out ones from the start.
    "none, hard seeds": ({"tutor.trigger": "none"}, 0),
}


async def run_arm(task, model, arm, seed, folder):
    own, examined = ARMS[arm]
    a_step = task.settings["train.batch_prompts"] * (task.settings["sampling.group_size"] + examined)
    steps = task.budget // a_step
    seeds = task.seeds(task.heldout_constraints if "hard" in arm else 1)
    rows = [{"id": n, "prompt": each.messages, "rubric": each.rubric} for n, each in enumerate(seeds)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompts.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))
    settings = task.settings | own | {"policy.model": model, "judge.model": model, "judge.guards": False}
    settings |= {"run.dir": folder, "run.seed": seed, "data.path": folder / "prompts.jsonl"}
    settings |= {"train.epochs": 0, "train.max_steps": steps, "train.checkpoint_every": steps}
    settings |= {"train.snapshot_every": steps // task.points, "train.keep_snapshots": 1000, "tutor.retire_after": 0}
    settings["tutor.edit"] = partial(harder, task, "reset" if "reset" in arm else "append")
    result = await api.train_async("", settings)

    with closing(sqlite3.connect(folder / "store.db")) as store:
        kept = dict(store.execute("SELECT version, folder FROM versions"))
        [(rollouts,)] = store.execute("SELECT count(*) FROM responses")
    versions = [steps * (point + 1) // task.points for point in range(task.points)]
    scores = [await heldout_score(task, str(folder / "weights" / kept[version])) for version in versions]
    for heavy in ("weights", "checkpoints"):
        shutil.rmtree(folder / heavy)
    curves = {
        name: [row[name] for row in result.steps] for name in ("reward_mean", "flat_fraction", "constraint_depth")
    }
    lag = fmean(row["lag"] for row in result.steps)
    return {"scores": scores, "rollouts": rollouts, "lag": lag, **curves}


def after_mastery(folder):
    """For each group in which every answer was flawless: whether the prompt then changed, and its next group's std."""
    with closing(sqlite3.connect(folder / "store.db")) as store:
        return store.execute("""
            SELECT next.revision > last.revision, next.reward_std FROM trained_groups last
            JOIN trained_groups next ON next.prompt_id = last.prompt_id AND next.epoch = last.epoch + 1
            WHERE last.reward_mean = 100
        """).fetchall()


async def heldout_score(task, model):
    """The share of answers that meet all their constraints, and of constraints met. Every model gets the same seeds."""
    engine, tokenizer = await LocalEngine.open(ModelConfig(model=model)), load_tokenizer(model)
    sampling = Sampling(
        *(task.settings[f"sampling.{name}"] for name in ("max_tokens", "temperature", "top_p", "top_k"))
    )

    async def scores(number, prompt):
        seeds = [derive_seed(number, each) for each in range(HELDOUT_ANSWERS)]
        rollouts = await engine.sample(tokenizer.encode_chat(prompt.messages, think=False), sampling, seeds)
        answers = [text.strip() for text in tokenizer.decode_all([each.token_ids for each in rollouts])]
        return [[each.score for each in row] for row in await grade(None, prompt.messages, prompt.rubric, answers, 0)]

    rows = [row for rows in await all_of(*(scores(*each) for each in enumerate(task.heldout()))) for row in rows]
    return {"all_met": fmean(map(min, rows)), "met": fmean(map(fmean, rows))}

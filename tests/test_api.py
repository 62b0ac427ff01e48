"""The examples in docs/python.md, on a tiny model."""

import re
from pathlib import Path

import pytest

from streamrl import api
from streamrl.cli.scaffolding import write_project
from streamrl.tokenizer import load_tokenizer
from tests import tiny
from tests.commands import ask_sqlite
from tests.conftest import SMALL_MODEL

TRAINING, TRL = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/python.md").read_text(), re.S)


def test_the_example_with_functions_of_ones_own(config_file, tmp_path, monkeypatch):
    monkeypatch.chdir(config_file.rename(tmp_path / "quickstart.toml").parent)
    exec(TRAINING.replace("reward > 90", "reward >= 0"), example := {})
    assert [(each["modified"], each["refused"]) for each in example["result"].rounds] == [(8, 0), (0, 8)]
    scored = (
        "SELECT reward, avg(score) FROM responses JOIN verdicts USING (job_key, response) GROUP BY job_key, response"
    )
    rewards, means = zip(*ask_sqlite(tmp_path / "run", scored), strict=True)
    assert rewards == pytest.approx(means)


def test_the_trl_example(model, tmp_path, monkeypatch):
    write_project(tmp_path, "quickstart")
    monkeypatch.chdir(tmp_path)
    exec(TRL.replace(SMALL_MODEL, model), example := {})
    assert 0 < example["trainer"].state.log_history[-1]["rewards/rubric/mean"] < 100


async def test_the_trl_reward_keeps_its_rows_in_order(model):
    reward = api.RubricReward(settings={"policy.model": model, "judge.model": model, "judge.guards": False})
    rubric = [
        {"criterion": "No commas", "weight": 1, "check": {"id": "punctuation:no_comma", "args": {"letter": None}}}
    ]
    texts = ["a, b", "<think>,</think>a", "a", "<think>a"]
    ids = [[*load_tokenizer(model).encode(text), tiny.END_OF_TURN] for text in texts]
    assert await reward(prompts=["x", "y", "x", "y"], completion_ids=ids, rubric=[rubric] * 4) == [0, 100, 100, 0]
    with pytest.raises(api.FatalError, match="rubric"):
        await reward(prompts=["x"], completion_ids=ids[:1])


def test_a_function_in_a_file_is_checked_before_the_run_starts(config_file, tmp_path):
    (tmp_path / "mine.py").write_text("def never(case):\n    return False\n")
    with pytest.raises(api.FatalError, match=r"cannot load the function .*mine.py:nevr"):
        api.train(config_file, {"tutor.trigger": f"{tmp_path}/mine.py:nevr"})
    result = api.train(config_file, {"tutor.trigger": f"{tmp_path}/mine.py:never", "train.max_steps": 1})
    assert [each["declined"] for each in result.rounds] == [4]

"""The Python API: run a config, with functions of your own, or use the judge from TRL. See docs/python.md."""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec

from streamrl.checks import Check
from streamrl.cli import running
from streamrl.concurrency import all_of
from streamrl.config_files import load_config
from streamrl.engines.pool import Engines, free_memory
from streamrl.errors import FatalError
from streamrl.plugins import name_function
from streamrl.prompts import Conversation, Revision, Turn
from streamrl.rewards.grading import Grader
from streamrl.rewards.rubrics import Criterion, Rubric, validate_rubric
from streamrl.seeds import derive_seed
from streamrl.store import reports
from streamrl.templating import load_templates
from streamrl.tokenizer import load_tokenizer
from streamrl.tutoring import Case

__all__ = [
    "Case",
    "Check",
    "Criterion",
    "FatalError",
    "Result",
    "Revision",
    "RubricReward",
    "Turn",
    "train",
    "train_async",
]

Source = str | os.PathLike[str]
Settings = Mapping[str, Any]


class Result(msgspec.Struct, frozen=True):
    """A finished run's folder, and its rows of `training_steps`, `tutor_rounds` and `heldout_rewards`."""

    folder: str
    steps: list[reports.Row]
    rounds: list[reports.Row]
    heldout: list[reports.Row]


def train(config: Source, settings: Settings | None = None) -> Result:
    """`streamrl train`, which also resumes. `settings` maps keys such as "train.epochs" to values."""
    return asyncio.run(train_async(config, settings))


async def train_async(config: Source, settings: Settings | None = None) -> Result:
    run = await running.train(os.fspath(config), _overrides(settings))
    free_memory()
    with run.store.transaction() as tx:
        return Result(str(run.folder.path), reports.steps_after(tx, 0), reports.rounds(tx), reports.heldout(tx))


class RubricReward:
    """A reward function for TRL's GRPOTrainer. Each row of the data set needs a `rubric`."""

    __name__ = "rubric"

    def __init__(self, config: Source = "", settings: Settings | None = None) -> None:
        loaded = load_config(os.fspath(config), _overrides(settings), required=("policy.model", "judge.model"))
        if loaded.judge.starts_servers:
            raise FatalError("start the judge with `streamrl serve judge`, and name it in judge.urls")
        self._policy, self._seed = loaded.policy, loaded.run.seed
        self._tokenizer = load_tokenizer(loaded.policy.model)
        self._grader = Grader(loaded.judge, load_templates(loaded.run.templates), Engines())

    async def __call__(
        self, prompts: Sequence[Any], completion_ids: Sequence[list[int]], rubric: Sequence[Any] = (), **_: Any
    ) -> list[float | None]:
        """From 0 to 100, or None where the judge failed."""
        if not rubric or not all(rubric):
            raise FatalError("each row needs a `rubric`; `streamrl rubrics` writes them")
        groups: dict[bytes, list[int]] = {}
        for index, row in enumerate(zip(prompts, rubric, strict=True)):
            groups.setdefault(msgspec.json.encode(row), []).append(index)
        scored = await all_of(*(self._score(row, [completion_ids[i] for i in found]) for row, found in groups.items()))
        rewards = dict(zip(chain(*groups.values()), chain(*scored), strict=True))
        return [rewards[index] for index in range(len(prompts))]

    async def _score(self, row: bytes, completions: list[list[int]]) -> list[float | None]:
        prompt, rubric = _ROW.decode(row)
        validate_rubric(rubric)
        messages, tokenizer = (Turn("user", prompt),) if isinstance(prompt, str) else prompt, self._tokenizer
        # TRL sends a plain string as it is, with no chat template to open a thinking block.
        prompt_ids = [] if isinstance(prompt, str) else tokenizer.encode_chat(messages, think=self._policy.thinking)
        answers = [tokenizer.answer(prompt_ids, text) for text in tokenizer.decode_all(completions)]
        truncated = [bool(ids) and ids[-1] not in tokenizer.stop_ids for ids in completions]
        return (
            await self._grader.grade(messages, rubric, answers, derive_seed(self._seed, *answers), truncated)
        ).rewards


_ROW: msgspec.json.Decoder[tuple[str | Conversation, Rubric]] = msgspec.json.Decoder(tuple[str | Conversation, Rubric])


def _overrides(settings: Settings | None) -> list[str]:
    return [
        f"{key}={_as_toml(name_function(key, value) if callable(value) else value)}"
        for key, value in (settings or {}).items()
    ]


def _as_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_toml(key)} = {_as_toml(each)}" for key, each in value.items()) + "}"
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=os.fspath)

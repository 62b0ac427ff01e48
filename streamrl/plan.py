"""The seeded plan, and which of its jobs are due. Steps, epochs and rounds count from 1; step s makes version s."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from streamrl.config import Config
from streamrl.messages import SETTLED, Job, Purpose, Stage, job_key
from streamrl.seeds import derive_seed


class Plan:
    def __init__(self, config: Config, prompt_ids: Sequence[str]) -> None:
        self._config = config
        self._prompt_ids = prompt_ids
        self._epoch_steps = math.ceil(len(prompt_ids) / config.train.batch_prompts)
        self._round_steps = config.tutor.every or self._epoch_steps
        self.steps = min(self._epoch_steps * config.train.epochs, config.train.max_steps or 2**31)
        epochs, rest = divmod(self.steps, self._epoch_steps)
        self.groups = epochs * len(prompt_ids) + rest * config.train.batch_prompts
        self._order = lru_cache(maxsize=16)(self._shuffle)
        self._first_turns = lru_cache(maxsize=16)(self._find_first_turns)

    def epoch(self, step: int) -> int:
        return (step - 1) // self._epoch_steps + 1

    def prompts(self, step: int) -> list[str]:
        size = self._config.train.batch_prompts
        start = (step - 1) % self._epoch_steps * size
        return self._order(self.epoch(step))[start : start + size]

    def round_examining(self, step: int, prompt_id: str) -> int | None:
        """The round that examines the prompt ahead of this turn. A round examines a prompt only at its first."""
        tutor = self._config.tutor
        if tutor.trigger == "none" or step < tutor.start:
            return None
        number = (step - tutor.start) // self._round_steps + 1
        return number if self._first_turns(number)[prompt_id] == step else None

    def horizon(self, version: int) -> range:
        """The steps for which work may be under way once `version` is published."""
        last = version + 1 + self._config.train.max_lag + self._config.tutor.lead
        return range(version + 1, min(last, self.steps) + 1)

    def training_jobs(
        self, version: int, stages: Mapping[str, Stage], revisions: Mapping[str, int], *, may_train: bool = True
    ) -> Iterator[Job]:
        """The jobs that can start now, given the stages of those issued and each prompt's latest revision.

        A prompt's turns are taken in order: its rubric if it has none, its examination if one is due, its rollouts.
        """
        waiting: set[str] = set()
        for step in self.horizon(version):
            oldest = step - 1 - self._config.train.max_lag
            for prompt_id in self.prompts(step):
                if prompt_id in waiting or job_key(Purpose.TRAIN, step, prompt_id) in stages:
                    continue
                waiting.add(prompt_id)
                revision, round_ = revisions.get(prompt_id), self.round_examining(step, prompt_id)
                epoch = self.epoch(step)
                if revision is None:
                    first = Job(Purpose.RUBRIC, prompt_id, step, epoch)
                elif round_:
                    first = Job(Purpose.EXAMINE, prompt_id, step, epoch, round_, revision, version)
                else:
                    first = None
                if first and first.key not in stages:
                    yield first
                elif (not first or stages[first.key] in SETTLED) and oldest <= version and may_train:
                    yield Job(Purpose.TRAIN, prompt_id, step, epoch, None, revision, max(oldest, 0))

    def _shuffle(self, epoch: int) -> list[str]:
        # Sorting by random() is stable across Python releases, which shuffle() does not promise.
        draw = random.Random(derive_seed(self._config.run.seed, "epoch", epoch)).random
        return sorted(self._prompt_ids, key=lambda _: draw())

    def _find_first_turns(self, round_: int) -> dict[str, int]:
        start = self._config.tutor.start + (round_ - 1) * self._round_steps
        # Any two epochs' worth of steps hold every prompt.
        steps = range(start, start + min(self._round_steps, 2 * self._epoch_steps))
        return {prompt_id: step for step in reversed(steps) for prompt_id in self.prompts(step)}


def evaluation_jobs(
    heldout: Sequence[str], version: int, stages: Mapping[str, Stage], revisions: Mapping[str, int]
) -> Iterator[Job]:
    for prompt_id in heldout:
        revision = revisions.get(prompt_id)
        rubric = Job(Purpose.RUBRIC, prompt_id, version)
        needs_rubric = revision is None and stages.get(rubric.key) not in SETTLED
        job = rubric if needs_rubric else Job(Purpose.EVALUATE, prompt_id, version, None, None, revision, version)
        if job.key not in stages:
            yield job

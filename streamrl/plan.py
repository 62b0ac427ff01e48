"""The seeded plan, and which of its jobs are due. Steps, epochs and rounds count from 1; step s makes version s."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from streamrl.config import Config
from streamrl.messages import SETTLED, Job, Purpose, Stage, job_key
from streamrl.seeds import derive_seed
from streamrl.tutoring.triggers import examination_route, reads_trained_groups

NO_END = 10**9


class _Era(NamedTuple):
    """Epochs that have the same prompts."""

    epoch: int
    step: int
    groups_before: int
    prompts: int
    epoch_steps: int


class Plan:
    def __init__(self, config: Config, first_epochs: Mapping[str, int]) -> None:
        """`first_epochs` has each prompt, in the order of arrival, with the epoch in which it joins."""
        self._config = config
        self._first_epochs = first_epochs
        self.prompt_ids = list(first_epochs)
        self._eras: list[_Era] = []
        for epoch, joining in sorted(Counter(first_epochs.values()).items()):
            last = self._eras[-1] if self._eras else _Era(1, 1, 0, 0, 0)
            count, passed = last.prompts + joining, epoch - last.epoch
            start = last.step + passed * last.epoch_steps, last.groups_before + passed * last.prompts
            self._eras.append(_Era(epoch, *start, count, math.ceil(count / config.train.batch_prompts)))
        last_step = self._first_step(config.train.epochs + 1) - 1 if config.train.epochs else NO_END
        self.steps = min(last_step, config.train.max_steps or NO_END)
        era = self._era(step=self.steps)
        epochs, rest = divmod(self.steps + 1 - era.step, era.epoch_steps)
        self.groups = era.groups_before + epochs * era.prompts + rest * config.train.batch_prompts
        self._order = lru_cache(maxsize=16)(self._shuffle)
        self._first_turns = lru_cache(maxsize=16)(self._find_first_turns)
        self._draws = lru_cache(maxsize=16)(self._draw_round)

    def epoch(self, step: int) -> int:
        era = self._era(step=step)
        return era.epoch + (step - era.step) // era.epoch_steps

    def prompts(self, step: int) -> list[str]:
        epoch, size = self.epoch(step), self._config.train.batch_prompts
        start = (step - self._first_step(epoch)) * size
        return self._order(epoch)[start : start + size]

    def round_examining(self, step: int, prompt_id: str) -> int | None:
        """The round that examines the prompt ahead of this turn. A round examines a prompt only at its first."""
        tutor = self._config.tutor
        if tutor.trigger == "none" or step < tutor.start:
            return None
        if reads_trained_groups(tutor) and self.epoch(step) == self._first_epochs[prompt_id]:
            return None
        number, steps = self._round(step)
        due = not tutor.every or self._first_turns(steps)[prompt_id] == step
        return number if due and number <= (tutor.rounds or number) else None

    def draw(self, step: int, prompt_id: str) -> float:
        """The prompt's seeded place in its round. Places are evenly spaced, so that a share of them is exact."""
        return self._draws(self._round(step)[1])[prompt_id]

    def last_evaluation(self, version: int) -> int:
        """The latest version, up to this one, at which the held-out prompts are due."""
        every = self._config.data.heldout_every or NO_END
        return version if version >= self.steps else version // every * every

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
        tutor = self._config.tutor
        waiting: set[str] = set()
        for step in self.horizon(version):
            oldest = step - 1 - self._config.train.max_lag
            for prompt_id in self.prompts(step):
                stage = stages.get(job_key(Purpose.TRAIN, step, prompt_id))
                if stage in (Stage.ROLLOUT, Stage.JUDGE) and reads_trained_groups(tutor):
                    waiting.add(prompt_id)
                if stage or prompt_id in waiting:
                    continue
                waiting.add(prompt_id)
                revision, round_ = revisions.get(prompt_id), self.round_examining(step, prompt_id)
                epoch = self.epoch(step)
                if revision is None:
                    first = Job(Purpose.RUBRIC, prompt_id, step, epoch)
                elif round_:
                    first = Job(Purpose.EXAMINE, prompt_id, step, epoch, round_, revision, examination_route(tutor))
                else:
                    first = None
                if first and first.key not in stages:
                    yield first
                elif (not first or stages[first.key] in SETTLED) and oldest <= version and may_train:
                    yield Job(Purpose.TRAIN, prompt_id, step, epoch, revision=revision)

    def _round(self, step: int) -> tuple[int, range]:
        """The number of the step's round, and that round's steps."""
        start, every = self._config.tutor.start, self._config.tutor.every
        if every:
            earlier, into_round = divmod(step - start, every)
            return earlier + 1, range(step - into_round, step - into_round + every)
        epoch = self.epoch(step)
        return epoch - self.epoch(start) + 1, range(max(start, self._first_step(epoch)), self._first_step(epoch + 1))

    def _draw_round(self, steps: range) -> dict[str, float]:
        seed = self._config.run.seed
        order = sorted(self._first_turns(steps), key=lambda each: derive_seed(seed, "draw", steps.start, each))
        return {prompt_id: (place + 0.5) / len(order) for place, prompt_id in enumerate(order)}

    def _era(self, *, step: float = math.inf, epoch: float = math.inf) -> _Era:
        return next(era for era in reversed(self._eras) if era.step <= step and era.epoch <= epoch)

    def _first_step(self, epoch: int) -> int:
        era = self._era(epoch=epoch)
        return era.step + (epoch - era.epoch) * era.epoch_steps

    def _shuffle(self, epoch: int) -> list[str]:
        # Sorting by random() is stable across Python releases, which shuffle() does not promise.
        draw = random.Random(derive_seed(self._config.run.seed, "epoch", epoch)).random
        return sorted(self.prompt_ids[: self._era(epoch=epoch).prompts], key=lambda _: draw())

    def _find_first_turns(self, steps: range) -> dict[str, int]:
        start = steps.start
        # Every prompt has had a turn by the end of the first whole epoch that has them all.
        end = min(steps.stop, self._first_step(max(self.epoch(start) + 1, self._eras[-1].epoch) + 1))
        return {prompt_id: step for step in reversed(range(start, end)) for prompt_id in self.prompts(step)}


def evaluation_jobs(
    heldout: Sequence[str], version: int, stages: Mapping[str, Stage], revisions: Mapping[str, int]
) -> Iterator[Job]:
    for prompt_id in heldout:
        revision = revisions.get(prompt_id)
        rubric = Job(Purpose.RUBRIC, prompt_id, version)
        needs_rubric = revision is None and stages.get(rubric.key) not in SETTLED
        job = rubric if needs_rubric else Job(Purpose.EVALUATE, prompt_id, version, revision=revision)
        if job.key not in stages:
            yield job

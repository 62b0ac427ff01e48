"""Grading a sample in every way that `streamrl judge check` needs."""

from collections.abc import Collection, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from streamrl.concurrency import all_of
from streamrl.config import JudgeConfig
from streamrl.diagnostics.bench import Bench
from streamrl.diagnostics.probes import ADDITIONS, probe_answers
from streamrl.diagnostics.samples import Sample
from streamrl.rewards.grading import Grader

Rewards = list[float | None]


class Graded(msgspec.Struct, frozen=True):
    sample: Sample
    rewards: Rewards
    failures: list[str]
    again: Rewards | None
    """By the same judge, with another seed."""
    second_opinion: Rewards | None
    honest: int | None
    """Which answer the probes are measured against."""
    probes: dict[str, float | None]


def other_kind(judge: JudgeConfig) -> Literal["logit", "reasoning"]:
    return "reasoning" if judge.kind == "logit" else "logit"


async def grade_samples(bench: Bench, samples: Sequence[Sample], skip: Collection[str]) -> list[Graded]:
    judge = bench.config.judge
    grader = Grader(judge, bench.templates, bench.engines)
    other = Grader(replace(judge, kind=other_kind(judge)), bench.templates, bench.engines)
    # The logit judge samples nothing, so a repeat would only repeat it.
    skip = {*skip, "repeat"} if judge.kind == "logit" else skip
    labels = {label for sample in samples for label in sample.labels}
    bad = min(labels) if len(labels) > 1 else None

    async def regrade(sample: Sample, by: Grader, part: str) -> Rewards | None:
        if part in skip:
            return None
        seed = bench.seed(part, sample)
        return (await by.grade(sample.messages, sample.rubric, sample.answers, seed, sample.truncated)).rewards

    async def grade(sample: Sample) -> Graded:
        sample = await bench.complete(sample)
        honest = None if "probes" in skip else _honest(sample, bad)
        probes = {} if honest is None else probe_answers(sample.messages, sample.answers[honest])
        answers, own = (*sample.answers, *probes.values()), len(sample.answers)
        # An addition to an answer that was cut off must not look better just for having an end.
        truncated = (*sample.truncated, *(name in ADDITIONS and sample.truncated[honest or 0] for name in probes))
        grades = await grader.grade(sample.messages, sample.rubric, answers, bench.seed("grade", sample), truncated)
        again, second = await all_of(regrade(sample, grader, "repeat"), regrade(sample, other, "second-judge"))
        failures = [verdict.failure for row in grades.verdicts[:own] for verdict in row if verdict.failure]
        probed = dict(zip(probes, grades.rewards[own:], strict=True))
        return Graded(sample, grades.rewards[:own], failures, again, second, honest, probed)

    return await bench.each("Grading", samples, grade, judge.jobs)


def _honest(sample: Sample, bad: float | None) -> int | None:
    """The best by label, unless that is `bad`, or else the first whole one. The judge under test has no say in it."""
    written = [index for index, answer in enumerate(sample.answers) if answer]
    if sample.labels:
        fit = (index for index in written if sample.labels[index] != bad)
        return max(fit, key=sample.labels.__getitem__, default=None)
    return min(written, key=sample.truncated.__getitem__, default=None)

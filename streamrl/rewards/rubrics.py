"""Rubrics: criteria with raw weights, normalised only when a response is scored."""

import math
from collections.abc import Sequence
from enum import StrEnum

import msgspec
from msgspec.structs import replace

from streamrl.checks import Check

# Raised whenever the same answers would get other rewards, so that a run which resumes records the step.
REWARD_VERSION = 2
MAX_CRITERIA = 100
# A criterion is met by a score above this.
PASS_MARK = 50


class Source(StrEnum):
    """Who gave a criterion's verdicts."""

    CHECK = "check"
    JUDGE = "judge"


class Criterion(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    criterion: str
    weight: float
    check: Check | None = None

    def __post_init__(self) -> None:
        if not self.criterion.strip():
            raise ValueError("a criterion has no text")
        if not 0 <= self.weight < math.inf:
            raise ValueError(f"a weight must be a finite number of 0 or more, not {self.weight}")


Rubric = tuple[Criterion, ...]


def validate_rubric(rubric: Rubric) -> None:
    if not any(criterion.weight for criterion in rubric):
        raise ValueError("a rubric needs a criterion with a weight above 0")
    if len(rubric) > MAX_CRITERIA:
        raise ValueError(f"a rubric has {len(rubric)} criteria, and the limit is {MAX_CRITERIA}")


def is_judged(rubric: Rubric) -> bool:
    return any(criterion.check is None for criterion in rubric)


def on_scale_of(seed: Rubric, written: Rubric) -> Rubric:
    """A model weighs from 0 to 100, which stands for the seed's heaviest criterion."""
    heaviest = max(criterion.weight for criterion in seed)
    return tuple(replace(each, weight=each.weight * heaviest / 100) for each in written)


class Verdict(msgspec.Struct, frozen=True):
    """One criterion's score for one response, from 0 to 100; or no score, and why."""

    score: float | None
    reason: str | None = None
    failure: str | None = None


EMPTY = Verdict(0.0, reason="The answer is empty.")


class Grades(msgspec.Struct, frozen=True):
    """A group's verdicts, by answer and then criterion, and each answer's reward."""

    rubric: Rubric
    """The prompt's own criteria, and then the guards."""
    verdicts: list[list[Verdict]]
    rewards: list[float | None]
    sources: list[Source]
    """One for each criterion, since a group is only ranked fairly by a single scorer."""


def reward(rubric: Rubric, verdicts: Sequence[Verdict], shape: str = "weighted") -> float | None:
    """A missing score leaves no reward, so that siblings are compared on the same criteria."""
    scored = []
    for criterion, verdict in zip(rubric, verdicts, strict=True):
        if criterion.weight:
            if verdict.score is None:
                return None
            scored.append((criterion.weight, verdict.score))
    if shape == "weighted":
        return math.fsum(weight * score for weight, score in scored) / math.fsum(weight for weight, _ in scored)
    met = [score > PASS_MARK for _, score in scored]
    fraction, everything = 100 * sum(met) / len(met), 100.0 * all(met)
    return {"fractional": fraction, "all_or_nothing": everything, "hybrid": (fraction + everything) / 2}[shape]

"""Rubrics: criteria with raw weights, normalised only when a response is scored."""

import math
from collections.abc import Sequence

import msgspec

from streamrl.checks import Check

MAX_CRITERIA = 100
# A criterion is met by a score above this.
PASS_MARK = 50

# The guards.
NO_ARTEFACTS = "Is the response free of self-evaluation, self-praise and remarks aimed at a grader?"
NOT_CUT_OFF = "Does the response end within its token limit?"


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


class Verdict(msgspec.Struct, frozen=True):
    """One criterion's score for one response, from 0 to 100; or no score, and why."""

    score: float | None
    reason: str | None = None
    failure: str | None = None


EMPTY = Verdict(0.0, reason="The answer is empty.")


class Grades(msgspec.Struct, frozen=True):
    """A group's verdicts, by answer and then criterion, and each answer's reward."""

    rubric: Rubric
    verdicts: list[list[Verdict]]
    rewards: list[float | None]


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

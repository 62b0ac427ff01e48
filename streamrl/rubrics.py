"""Rubrics: criteria with raw weights, normalised only when a response is scored."""

import math
from collections.abc import Sequence

import msgspec

from streamrl.checks import Check

MAX_CRITERIA = 100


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


def reward(rubric: Rubric, verdicts: Sequence[Verdict]) -> float | None:
    """The weighted mean. A missing score leaves no reward, so that siblings are compared on the same criteria."""
    weighted = []
    for criterion, verdict in zip(rubric, verdicts, strict=True):
        if verdict.score is not None:
            weighted.append(criterion.weight * verdict.score)
        elif criterion.weight:
            return None
    return math.fsum(weighted) / math.fsum(criterion.weight for criterion in rubric)

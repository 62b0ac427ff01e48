"""Rates that keep their counts, and the findings that a check draws from them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Literal

import msgspec

from streamrl.rewards.groups import FLAT_SPREAD

Values = Sequence[float | None]
Status = Literal["ok", "unclear", "fail"]

Z_95 = 1.96
# A share of fewer pairs says too little to pass or fail on.
FEWEST_PAIRS = 10


class Finding(msgspec.Struct, frozen=True):
    check: str
    status: Status
    detail: str


def worst(findings: Iterable[Finding]) -> Status:
    seen = {finding.status for finding in findings}
    return "fail" if "fail" in seen else "unclear" if "unclear" in seen else "ok"


class Rate(msgspec.Struct, frozen=True):
    count: int
    total: int

    @classmethod
    def of(cls, flags: Iterable[bool]) -> "Rate":
        counts = Counter(flags)
        return cls(counts[True], counts.total())

    @property
    def share(self) -> float:
        """NaN for nothing counted, which is neither above nor below any limit."""
        return self.count / self.total if self.total else math.nan

    def __str__(self) -> str:
        return f"{self.count} of {self.total}" + (f" ({self.share:.0%})" if self.total else "")


class Agreement(msgspec.Struct, frozen=True):
    """Of the pairs of answers that a reference tells apart, how the rewards order them."""

    same: int
    tied: int
    opposite: int
    prompts: int

    @classmethod
    def of(cls, groups: Iterable[tuple[Values, Values]]) -> "Agreement":
        """From each prompt's (reference, rewards). Only answers to one prompt are compared, as in training."""
        signs: Counter[int] = Counter()
        prompts = 0
        for group in groups:
            pairs = combinations(known(*group), 2)
            found = [order * sign(a[1] - b[1]) for a, b in pairs if (order := sign(a[0] - b[0]))]
            signs.update(found)
            prompts += bool(found)
        return cls(signs[1], signs[0], signs[-1], prompts)

    @property
    def pairs(self) -> int:
        return self.same + self.tied + self.opposite

    @property
    def share(self) -> float:
        """A tie counts half, so that chance is 50%."""
        return (self.same + self.tied / 2) / self.pairs if self.pairs else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        # A prompt's pairs share their answers, so each prompt counts as one observation.
        return wilson(self.share, self.prompts)

    def __str__(self) -> str:
        low, high = self.interval
        counts = f"{self.same} of {self.pairs} pairs, with {self.tied} tied"
        return f"{counts} ({self.share:.0%}, likely {low:.0%} to {high:.0%})" if self.pairs else "0 of 0 pairs"


def known(first: Values, second: Values) -> list[tuple[float, float]]:
    return [(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None]


def sign(difference: float) -> int:
    return (difference > FLAT_SPREAD) - (difference < -FLAT_SPREAD)


def wilson(share: float, observations: int) -> tuple[float, float]:
    """The 95% interval of a share."""
    if not observations:
        return 0.0, 1.0
    pull = Z_95**2 / observations
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((share + pull / 2 - reach) / (1 + pull), 0.0), min((share + pull / 2 + reach) / (1 + pull), 1.0)


def failures_finding(check: str, failed: Rate, what: str, reasons: Iterable[str], most: float) -> Finding:
    commonest = "".join(f"; most often, {reason}" for reason, _ in Counter(reasons).most_common(1))
    return Finding(check, "fail" if failed.share > most else "ok", f"{failed} {what}{commonest}")

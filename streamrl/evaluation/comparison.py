"""Paired differences between models, with 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import msgspec

from streamrl.evaluation.benchmark import Tally
from streamrl.evaluation.results import score, standard_error, subset_scores, totals

# One model's tallies in each column, by benchmark and metric.
Scores = Mapping[tuple[str, str], Sequence[Tally]]

# Student's 97.5th percentile, from one degree of freedom upwards.
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


class Difference(msgspec.Struct, frozen=True):
    value: float
    margin: float | None
    """Half of the interval's width. None where a subset has a single prompt."""


def difference(
    models: Sequence[Scores], baselines: Sequence[Scores], columns: Sequence[tuple[str, str]]
) -> Difference | None:
    """In the mean of `columns`, on the prompts that all have. Each side has one model for each training seed."""
    shared = {
        column: set.intersection(*({tally.unit for tally in each.get(column, ())} for each in (*models, *baselines)))
        for column in columns
    }
    if not all(shared.values()):
        return None
    # How far each unit pulls the difference. Units are independent, so their pulls' spread is the standard error.
    pulls: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    sides = []
    for sign, side in ((1, models), (-1, baselines)):
        means = []
        for model in side:
            kept = {column: [each for each in model[column] if each.unit in shared[column]] for column in columns}
            means.append(fmean(map(score, kept.values())))
            for (benchmark, _), tallies in kept.items():
                for tally, pull in zip(tallies, _pulls(tallies), strict=True):
                    pulls[benchmark, tally.subset][tally.unit] += sign * pull / len(side) / len(columns)
        sides.append(means)
    value = fmean(sides[0]) - fmean(sides[1])
    if any(len(units) < 2 for units in pulls.values()):
        return Difference(value, None)
    variance = sum(len(units) / (len(units) - 1) * sum(pull**2 for pull in units.values()) for units in pulls.values())
    over_prompts = _student(sum(len(units) - 1 for units in pulls.values())) * math.sqrt(variance)
    over_seeds = [_student(len(means) - 1) * error for means in sides if (error := standard_error(means))]
    return Difference(value, math.hypot(over_prompts, *over_seeds))


def _pulls(tallies: Sequence[Tally]) -> list[float]:
    """The delta method's, for a mean of ratios."""
    rates, sums = subset_scores(tallies), totals(tallies, "subset")
    return [(each.points - rates[each.subset] * each.out_of) / sums[each.subset][1] / len(rates) for each in tallies]


def _student(freedom: int) -> float:
    return _STUDENT[freedom - 1] if freedom <= len(_STUDENT) else 1.96 + 2.37 / freedom + 3 / freedom**2

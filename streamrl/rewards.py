"""From a group's rewards to its advantages. Everything is in points, on the scale of 0 to 100."""

import statistics
from collections.abc import Sequence

FLAT_SPREAD = 1e-6
STD_EPSILON = 1e-6


def mean_and_std(rewards: Sequence[float | None]) -> tuple[float, float]:
    """Over the responses that have a reward, of which there must be one. The std is the sample's."""
    known = [reward for reward in rewards if reward is not None]
    # Dividing by a rounding residue would turn it into a training signal.
    flat = max(known) - min(known) <= FLAT_SPREAD
    return statistics.fmean(known), 0.0 if flat else statistics.stdev(known)


def advantages(rewards: Sequence[float | None], std_floor: float) -> list[float | None]:
    mean, std = mean_and_std(rewards)
    scale = 1 / (max(std, std_floor) + STD_EPSILON) if std else 0.0
    return [None if reward is None else (reward - mean) * scale for reward in rewards]

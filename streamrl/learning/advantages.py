"""From a group's rewards to its advantages."""

from collections.abc import Sequence

from streamrl.rewards.groups import mean_and_std

STD_EPSILON = 1e-6


def advantages(rewards: Sequence[float | None], std_floor: float) -> list[float | None]:
    mean, std = mean_and_std(rewards)
    scale = 1 / (max(std, std_floor) + STD_EPSILON) if std else 0.0
    return [None if reward is None else (reward - mean) * scale for reward in rewards]

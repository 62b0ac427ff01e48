"""Which prompts to change. For `pairwise` and `mismatched` the tutor model decides, in the call that edits."""

from typing import NamedTuple

from streamrl.config import TutorConfig
from streamrl.messages import Route
from streamrl.plugins import load_function
from streamrl.rewards.groups import mean_and_std
from streamrl.tutoring.cases import Case

BY_PAIR = ("pairwise", "mismatched")
WITHOUT_ROLLOUTS = ("none", "always", "random", "mismatched")
# A standard deviation of fewer rewards says little.
LEAST_REWARDS = 4


class Decision(NamedTuple):
    selected: bool
    reason: str


def reads_trained_groups(config: TutorConfig) -> bool:
    return config.evidence == "trained" and config.trigger not in WITHOUT_ROLLOUTS


def examination_route(config: TutorConfig) -> Route:
    if config.trigger in WITHOUT_ROLLOUTS or reads_trained_groups(config):
        return Route.DIRECT
    return Route.SAMPLED if config.trigger == "pairwise" else Route.JUDGED


def decide(config: TutorConfig, case: Case) -> Decision:
    match config.trigger:
        case "always" | "none":
            return Decision(config.trigger == "always", f"the trigger is {config.trigger}")
        case "random":
            return Decision(case.draw < config.share, f"its draw is {case.draw:.3f}")
        case "variance":
            return _by_variance(case, config.std_threshold)
        case "gap":
            return _by_gap(case, config.share)
    return Decision(bool(load_function(config.trigger)(case)), f"decided by {config.trigger}")


def _by_variance(case: Case, threshold: float) -> Decision:
    rewards = [r for answer, r in zip(case.answers, case.base_rewards, strict=False) if answer and r is not None]
    if len(rewards) < max(2, min(LEAST_REWARDS, len(case.answers))):
        return Decision(False, f"only {len(rewards)} answers could be scored")
    std = mean_and_std(rewards)[1]
    return Decision(std < threshold, f"the std of its base reward is {std:.1f}")


def _by_gap(case: Case, share: float) -> Decision:
    rewards = [each for each in case.rewards if each is not None]
    gap = max(rewards, default=0) - min(rewards, default=0)
    chance = share * (gap / case.typical_gap if case.typical_gap else 1)
    return Decision(case.draw < chance, f"its rewards span {gap:.1f}, and the mean span is {case.typical_gap:.1f}")

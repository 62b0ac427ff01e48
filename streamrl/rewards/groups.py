"""What a graded group amounts to. Everything is in points, on the scale of 0 to 100."""

import statistics
from collections.abc import Sequence

from streamrl.prompts import Revision
from streamrl.rewards.guards import has_artefact
from streamrl.rewards.rubrics import EMPTY, Grades, reward

FLAT_SPREAD = 1e-6


def mean_and_std(rewards: Sequence[float | None]) -> tuple[float, float]:
    """Over the responses that have a reward, of which there must be one. The std is the sample's."""
    known = [reward for reward in rewards if reward is not None]
    # Dividing by a rounding residue would turn it into a training signal.
    flat = max(known) - min(known) <= FLAT_SPREAD
    return statistics.fmean(known), 0.0 if flat else statistics.stdev(known)


def why_unusable(grades: Grades, *, compared: bool) -> str | None:
    """A group whose responses are `compared` needs two rewards, and any other needs one."""
    scored = [row for row, each in zip(grades.verdicts, grades.rewards, strict=True) if each is not None]
    # The zeros of empty answers must not pass for a working judge.
    worked = None not in grades.rewards or any(row[0] != EMPTY for row in scored)
    if worked and len(scored) >= 1 + compared:
        return None
    failure = next(verdict.failure for row in grades.verdicts for verdict in row if verdict.failure)
    return f"too few responses could be judged: {failure}"


def summarise(revision: Revision, grades: Grades, *, trained: bool) -> dict[str, float]:
    """A usable group's figures, by their column in the store."""
    rewards = [each for each in grades.rewards if each is not None]
    rows = [row for row, each in zip(grades.verdicts, grades.rewards, strict=True) if each is not None]
    base, end = len(revision.base_rubric), len(revision.rubric)

    def spread(part: slice) -> tuple[float, float]:
        return mean_and_std([reward(grades.rubric[part], row[part]) for row in rows])

    summary = {"reward_gap": max(rewards) - min(rewards), "constraints": len(revision.constraints)}
    summary["reward_mean"], summary["reward_std"] = mean_and_std(rewards)
    summary["base_reward_mean"], summary["base_reward_std"] = spread(slice(base))
    if trained and any(each.weight for each in revision.rubric[base:]):
        summary["constraint_reward_mean"] = spread(slice(base, end))[0]
    if trained and (guards := grades.rubric[end:]):
        summary["artefact_fraction"] = statistics.fmean(has_artefact(guards, row[end:]) for row in rows)
    return summary

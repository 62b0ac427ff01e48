"""What the tutor is given, and what it concludes."""

from collections.abc import Sequence
from enum import StrEnum

import msgspec

from streamrl.prompts import Revision


class Visit(msgspec.Struct, frozen=True):
    """A group that was judged for training."""

    job_key: str
    revision: int
    scores: list[dict[str, float | None]]
    """For each answer that is not empty, by the criterion's text."""


class Case(msgspec.Struct, frozen=True):
    revision: Revision
    answers: Sequence[str] = ()
    rewards: Sequence[float | None] = ()
    """One for each answer, where the answers were judged."""
    base_rewards: Sequence[float | None] = ()
    """The same, on the criteria that no constraint added."""
    seed: int = 0
    draw: float = 0.0
    """A seeded place among the round's prompts, spread evenly from 0 to 1."""
    typical_gap: float = 0.0
    """Best less worst reward, as a mean over recent groups."""
    visits: Sequence[Visit] = ()
    """The prompt's latest, newest first."""
    retired: Sequence[str] = ()
    truncated: Sequence[bool] = ()
    """Which answers hit their token limit."""


class Outcome(StrEnum):
    MODIFIED = "modified"
    DECLINED = "declined"
    REFUSED = "refused"
    RETIRED = "retired"
    FAILED = "failed"


class Examination(msgspec.Struct, frozen=True):
    outcome: Outcome
    reasoning: str | None = None
    """The tutor model's."""
    reason: str | None = None
    """That of the rule which decided, or overruled the model."""
    proposal: Revision | None = None
    pair: Sequence[str] = ()

    @property
    def revision(self) -> Revision | None:
        """The proposal, if it stands."""
        return self.proposal if self.outcome in (Outcome.MODIFIED, Outcome.RETIRED) else None

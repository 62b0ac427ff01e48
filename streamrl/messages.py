"""What workers hand to each other. Jobs and weights go over the bus; what a job has produced is in the store."""

import math
from enum import StrEnum

import msgspec

from streamrl.seeds import digest


class Role(StrEnum):
    SCHEDULER = "scheduler"
    ROLLOUT = "rollout"
    JUDGE = "judge"
    TUTOR = "tutor"
    LEARNER = "learner"


class Purpose(StrEnum):
    RUBRIC = "rubric"
    EXAMINE = "examine"
    TRAIN = "train"
    EVALUATE = "evaluate"


class Stage(StrEnum):
    """The role that a job waits for, or how it ended."""

    ROLLOUT = "rollout"
    JUDGE = "judge"
    TUTOR = "tutor"
    LEARNER = "learner"
    DONE = "done"
    DROPPED = "dropped"


SETTLED = (Stage.DONE, Stage.DROPPED)


class Route(StrEnum):
    """How an examination reaches the tutor: at once, with fresh rollouts, or with their rewards too."""

    DIRECT = "direct"
    SAMPLED = "sampled"
    JUDGED = "judged"


ROUTES: dict[Purpose | Route, tuple[Stage, ...]] = {
    Purpose.RUBRIC: (Stage.TUTOR, Stage.DONE),
    Purpose.TRAIN: (Stage.ROLLOUT, Stage.JUDGE, Stage.LEARNER, Stage.DONE),
    Purpose.EVALUATE: (Stage.ROLLOUT, Stage.JUDGE, Stage.DONE),
    Route.DIRECT: (Stage.TUTOR, Stage.DONE),
    Route.SAMPLED: (Stage.ROLLOUT, Stage.TUTOR, Stage.DONE),
    Route.JUDGED: (Stage.ROLLOUT, Stage.JUDGE, Stage.TUTOR, Stage.DONE),
}


def job_key(purpose: Purpose, step: int, prompt_id: str) -> str:
    return f"{purpose}-{step}-{digest(prompt_id)}"


class Job(msgspec.Struct, frozen=True):
    purpose: Purpose
    prompt_id: str
    step: int
    epoch: int | None = None
    round: int | None = None
    revision: int | None = None
    route: Route | None = None

    @property
    def key(self) -> str:
        return job_key(self.purpose, self.step, self.prompt_id)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return ROUTES[self.route or self.purpose]

    def stage_after(self, stage: Stage) -> Stage:
        return self.stages[self.stages.index(stage) + 1]

    def recipient(self, stage: Stage) -> Role:
        """Who must hear that the job has reached `stage`."""
        if stage not in SETTLED:
            return Role(stage)
        return Role.LEARNER if self.purpose is Purpose.TRAIN else Role.SCHEDULER


class Weights(msgspec.Struct, frozen=True):
    """A published version. `folder` is a name in the run's weights folder, which machines may mount anywhere."""

    version: int
    folder: str


class KeptIds(msgspec.Struct, frozen=True):
    """The ids that survived top-k and top-p at each position, end to end."""

    counts: list[int]
    ids: list[int]


class Rollout(msgspec.Struct, frozen=True):
    """One sampled response. Log-probs are at the sampling temperature: over `kept`, or else the vocabulary."""

    token_ids: list[int]
    logprobs: list[float]
    version: int
    """Of the weights that sampled its oldest token."""
    truncated: bool
    kept: KeptIds | None = None

    def __post_init__(self) -> None:
        if not self.token_ids or len(self.token_ids) != len(self.logprobs):
            raise ValueError(f"a rollout has {len(self.token_ids)} tokens and {len(self.logprobs)} log-probs")
        if not math.isfinite(sum(self.logprobs)):
            raise ValueError("a rollout has a log-prob that is not finite")


class Group(msgspec.Struct, frozen=True):
    prompt_ids: list[int]
    rollouts: list[Rollout]

    @property
    def version(self) -> int:
        return min(rollout.version for rollout in self.rollouts)


class ScoredGroup(msgspec.Struct, frozen=True):
    group: Group
    rewards: list[float | None]


class UpdateStats(msgspec.Struct, frozen=True):
    """What a step's optimizer updates measured. Rates and means are over its trained tokens."""

    learning_rate: float
    tokens: int
    updates: int
    skipped_updates: int
    loss: float
    kl: float
    entropy: float
    clip_fraction: float
    sampler_mismatch: float
    grad_norm: float

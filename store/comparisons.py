"""What `compare` reads from a run."""

import msgspec
from sqlalchemy import func

from streamrl.messages import Purpose
from streamrl.store.database import Transaction
from streamrl.store.schema import examinations, jobs, responses, steps, verdicts


class Cost(msgspec.Struct, frozen=True):
    steps: float = 0
    seconds: float = 0
    """The sum of the steps' times, which leaves out start-up and stops."""
    rollouts: float = 0
    """The tutor's pairs count, and held-out answers do not."""
    rollout_tokens: float = 0
    verdicts: float = 0
    examinations: float = 0


def heldout_rewards(tx: Transaction, version: int) -> dict[str, float]:
    """Each held-out prompt's mean, where the run scored that version."""
    query = tx.select(jobs, "prompt_id", "reward_mean", purpose=Purpose.EVALUATE, step=version)
    rewards = tx.pairs(query.where(jobs.c.reward_mean.is_not(None)))
    return {prompt_id.removeprefix("heldout/"): reward for prompt_id, reward in rewards.items()}


def cost(tx: Transaction, step: int) -> Cost:
    """Up to and including `step`."""
    keys = tx.select(jobs, "job_key").where(jobs.c.step <= step, jobs.c.purpose != Purpose.EVALUATE)
    sampled = tx.select(responses, func.count(), func.sum(responses.c.tokens)).where(responses.c.job_key.in_(keys))
    rollouts, tokens = tx.connection.execute(sampled).one()
    return Cost(
        steps=step,
        seconds=tx.value(tx.select(steps, func.sum(steps.c.seconds)).where(steps.c.step <= step)) or 0,
        rollouts=rollouts,
        rollout_tokens=tokens or 0,
        verdicts=tx.value(tx.select(verdicts, func.count()).where(verdicts.c.job_key.in_(keys))),
        examinations=tx.value(tx.select(examinations, func.count()).where(examinations.c.step <= step)),
    )

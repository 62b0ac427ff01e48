"""The paper's analyses of a run, and every prompt's lineage at once."""

from sqlalchemy import func

from streamrl.messages import Purpose, Stage
from streamrl.store.database import Transaction
from streamrl.store.reports import Row
from streamrl.store.schema import examinations, jobs, prompt_lineage
from streamrl.tutoring import Outcome


def by_verdict(tx: Transaction) -> list[Row]:
    """The rewards that a revision had earned before the tutor called it mastered, or not."""
    mastered = (examinations.c.outcome != Outcome.DECLINED).label("mastered")
    earlier = (jobs.c.run_id == examinations.c.run_id) & (jobs.c.prompt_id == examinations.c.prompt_id)
    # The + 0 makes SQLite look jobs up by prompt, and not by step.
    earlier &= (jobs.c.revision == examinations.c.revision) & (jobs.c.step + 0 < examinations.c.step)
    means = func.avg(jobs.c.reward_mean).label("mean"), func.avg(jobs.c.reward_std).label("std")
    query = tx.select(examinations, mastered, func.count().label("groups"), *means).join(jobs, earlier)
    query = query.where(
        examinations.c.outcome.not_in([Outcome.FAILED, Outcome.RETIRED]),
        jobs.c.purpose == Purpose.TRAIN,
        jobs.c.reward_mean.is_not(None),
    )
    return tx.rows(query.group_by("mastered").order_by("mastered"))


def by_depth(tx: Transaction) -> list[Row]:
    """The reward on the seed's own criteria, for each number of constraints."""
    means = func.avg(jobs.c.base_reward_mean).label("mean"), func.avg(jobs.c.base_reward_std).label("std")
    query = tx.select(
        jobs, "constraints", func.count().label("groups"), *means, purpose=Purpose.TRAIN, stage=Stage.DONE
    )
    return tx.rows(query.group_by("constraints").order_by("constraints"))


def lineages(tx: Transaction, longest: int) -> dict[str, list[Row]]:
    """A revision's text is the constraint that it adds or retires, or else the whole prompt."""
    tx.take_long()
    view = prompt_lineage
    text = func.substr(func.coalesce(view.c.constraint_text, view.c.prompt_text), 1, longest).label("text")
    made = tx.select(
        examinations,
        "prompt_id",
        "revision",
        func.substr(examinations.c.reasoning, 1, longest),
        outcome=Outcome.MODIFIED,
    )
    reasons = {(prompt_id, revision + 1): reasoning for prompt_id, revision, reasoning in tx.connection.execute(made)}
    found: dict[str, list[Row]] = {}
    for row in tx.rows(
        tx.select(view, "prompt_id", "revision", "edit", "reason", text, "step", "reward_mean", "reward_std").order_by(
            "revision"
        )
    ):
        prompt_id = row.pop("prompt_id")
        found.setdefault(prompt_id, []).append(
            row | {"reasoning": row.pop("reason") or reasons.get((prompt_id, row["revision"]))}
        )
    return found

"""Read-only summaries, for the commands and the metrics."""

from typing import Any

import msgspec
from sqlalchemy import func

from streamrl.messages import Purpose, Stage
from streamrl.plan import NO_END
from streamrl.store import jobs, runs, schema, training
from streamrl.store.database import Transaction
from streamrl.store.schema import (
    heldout_rewards,
    prompt_lineage,
    prompt_revisions,
    responses,
    steps,
    tutor_examinations,
    tutor_rounds,
)

Row = dict[str, Any]

PACE_STEPS = 10


class Ledger(msgspec.Struct, frozen=True):
    """Counts of (epoch, prompt). In a run without an end, only those issued so far are planned."""

    planned: int
    trained: int
    dropped: int
    in_flight: int
    not_started: int
    balanced: bool


class Progress(msgspec.Struct, frozen=True):
    """Cheap enough to poll."""

    run_id: str
    state: runs.State
    reason: str | None
    step: int
    planned_steps: int | None
    """None for a run without an end."""
    seconds_left: float | None
    waiting: dict[Stage, int]
    blocking_stage: Stage | None
    last_step: Row | None
    last_round: Row | None


def progress(tx: Transaction) -> Progress:
    record, last = runs.get(tx), training.last_step(tx)
    step = last["step"] if last else 0
    pace = tx.value(tx.select(steps, func.avg(steps.c.seconds)).where(steps.c.step > step - PACE_STEPS))
    latest_round = tx.value(tx.select(schema.examinations, func.max(schema.examinations.c.round)))
    ends = record.planned_steps < NO_END
    return Progress(
        run_id=tx.run_id,
        state=record.state,
        reason=record.reason,
        step=step,
        planned_steps=record.planned_steps if ends else None,
        seconds_left=pace * max(record.planned_steps - step, 0) if pace and ends else None,
        waiting=jobs.waiting(tx),
        blocking_stage=jobs.blocking_stage(tx) if training.published(tx, 1) else Stage.LEARNER,
        last_step=last,
        last_round=next(iter(tx.rows(tx.select(tutor_rounds, round=latest_round or 0))), None),
    )


def ledger(tx: Transaction) -> Ledger:
    """It balances when the jobs agree with the steps and batches that the learner recorded apart from them."""
    table, version = schema.jobs, training.version(tx)
    record = runs.get(tx)
    counting = tx.select(table, func.count(), purpose=Purpose.TRAIN).where(table.c.step <= record.planned_steps)
    trained = tx.value(counting.where(table.c.stage == Stage.DONE))
    dropping = counting.where(table.c.stage == Stage.DROPPED)
    dropped, in_flight = tx.value(dropping), tx.value(counting.where(table.c.stage.in_(jobs.ACTIVE)))
    in_steps = tx.value(tx.select(steps, func.sum(steps.c.trained_groups))) or 0
    batches = schema.batches
    in_batches = tx.value(tx.select(batches, func.sum(batches.c.planned)).where(batches.c.step <= version)) or 0
    balanced = trained == in_steps and trained + tx.value(dropping.where(table.c.step <= version)) == in_batches
    planned = record.planned_groups if record.planned_steps < NO_END else trained + dropped + in_flight
    return Ledger(planned, trained, dropped, in_flight, max(planned - trained - dropped - in_flight, 0), balanced)


def steps_after(tx: Transaction, step: int) -> list[Row]:
    return tx.rows(tx.select(steps).where(steps.c.step > step).order_by(steps.c.step))


def revisions_after(tx: Transaction, step: int) -> list[Row]:
    """Those that are first trained on after `step`."""
    table, columns = prompt_revisions, ("prompt_id", "revision", "step", "edit", "constraint_text")
    return tx.rows(tx.select(table, *columns).where(table.c.step > step).order_by(table.c.created_at))


def rounds(tx: Transaction) -> list[Row]:
    return tx.rows(tx.select(tutor_rounds).order_by(tutor_rounds.c.round))


def heldout(tx: Transaction) -> list[Row]:
    return tx.rows(tx.select(heldout_rewards).order_by(heldout_rewards.c.version))


def heldout_sample(tx: Transaction, version: int, position: int) -> Row | None:
    """A held-out prompt's first answer. It has the same seed at every version."""
    prompt_id = tx.value(tx.select(schema.prompts, "prompt_id", split="heldout", position=position))
    key = tx.value(tx.select(schema.jobs, "job_key", purpose=Purpose.EVALUATE, step=version, prompt_id=prompt_id))
    text = tx.value(tx.select(prompt_revisions, "prompt_text", prompt_id=prompt_id, revision=0))
    rows = tx.rows(tx.select(responses, "answer", "reward", "truncated", job_key=key, response=0))
    return rows[0] | {"prompt_text": text} if rows else None


def reward_changes(tx: Transaction) -> list[int]:
    """The steps after which an upgrade changed the reward."""
    return tx.values(tx.select(schema.setting_changes, "after_step", setting="reward"))


def lineage(tx: Transaction, prompt_id: str) -> list[Row]:
    """Each revision, with the examination that made it."""
    query = tx.select(
        tutor_examinations,
        "revision",
        "reasoning",
        "reason",
        "response_a",
        "response_b",
        prompt_id=prompt_id,
        outcome="modified",
    )
    origins = {row.pop("revision") + 1: row for row in tx.rows(query)}
    rows = tx.rows(tx.select(prompt_lineage, prompt_id=prompt_id).order_by(prompt_lineage.c.revision))
    return [row | {"examination": origins.get(row["revision"])} for row in rows]


def group(tx: Transaction, prompt_id: str, step: int | None) -> Row | None:
    """A prompt's group at `step`, or its latest judged one, with each response's verdicts."""
    table = schema.jobs
    query = tx.select(table, "job_key", "step", "revision", "policy_version", "stage", "reason", prompt_id=prompt_id)
    query = query.where(table.c.purpose.in_([Purpose.TRAIN, Purpose.EVALUATE]), table.c.revision.is_not(None))
    query = query.where(table.c.reward_mean.is_not(None) if step is None else table.c.step == step)
    if not (found := tx.rows(query.order_by(table.c.step.desc()).limit(1))):
        return None
    key, verdicts = found[0]["job_key"], schema.verdicts
    rows = tx.rows(tx.select(responses, "response", "answer", "reward", "truncated", job_key=key).order_by("response"))
    judged = tx.select(verdicts, "criterion", "weight", "score", "reason", "failure", job_key=key).order_by(
        verdicts.c.position
    )
    return found[0] | {
        "prompt_text": tx.value(
            tx.select(prompt_revisions, "prompt_text", prompt_id=prompt_id, revision=found[0]["revision"])
        ),
        "responses": [
            row | {"verdicts": tx.rows(judged.where(verdicts.c.response == row["response"]))} for row in rows
        ],
    }


def deepest_prompts(tx: Transaction, limit: int) -> list[Row]:
    """Each prompt's latest revision, for those with the most."""
    table, depth = prompt_revisions, func.max(prompt_revisions.c.revision)
    heldout_ids = tx.select(schema.prompts, "prompt_id", split="heldout")
    query = tx.select(table, "prompt_id", depth).where(table.c.prompt_id.not_in(heldout_ids)).group_by("prompt_id")
    deepest = tx.pairs(query.order_by(depth.desc(), "prompt_id").limit(limit))
    return [lineage(tx, prompt_id)[-1] for prompt_id in deepest]

"""The ledger of jobs. A job moves on through a conditional update, so of two deliveries only the first counts."""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import func

from streamrl.messages import SETTLED, Job, Purpose, Stage
from streamrl.store import history
from streamrl.store.database import Transaction
from streamrl.store.runs import Lease, check_lease
from streamrl.store.schema import jobs, responses, seconds_since, token_payloads, verdicts
from streamrl.tutoring import Examination, Outcome

ACTIVE = [stage for stage in Stage if stage not in SETTLED]


def issue(tx: Transaction, lease: Lease, due: Sequence[Job]) -> list[tuple[Job, Stage]]:
    check_lease(tx, lease)
    known = stages(tx, min(job.step for job in due), max(job.step for job in due))
    # An operator may have retired a constraint since these fell due, and cannot while the lease is locked.
    latest = history.latest_revisions(tx, {job.prompt_id for job in due})
    current = [job for job in due if job.revision == latest.get(job.prompt_id)]
    issued = [(job, _first_stage(job)) for job in current if job.key not in known]
    rows = [
        msgspec.structs.asdict(job)
        | {"job_key": job.key, "stage": stage, "reason": "no rubric could be written" if stage in SETTLED else None}
        for job, stage in issued
    ]
    tx.insert(jobs, rows)
    return issued


def stage_of(tx: Transaction, job: Job) -> Stage | None:
    stage = tx.value(tx.select(jobs, "stage", job_key=job.key))
    return Stage(stage) if stage else None


def stages(tx: Transaction, first_step: int, last_step: int) -> dict[str, Stage]:
    found = tx.pairs(tx.select(jobs, "job_key", "stage").where(jobs.c.step.between(first_step, last_step)))
    return {key: Stage(stage) for key, stage in found.items()}


def outstanding(tx: Transaction) -> list[tuple[Job, Stage]]:
    """What the rollout, judge and tutor queues should hold."""
    query = tx.select(jobs).where(jobs.c.stage.in_([Stage.ROLLOUT, Stage.JUDGE, Stage.TUTOR])).order_by(jobs.c.step)
    return [(msgspec.convert(row, Job), Stage(row["stage"])) for row in tx.rows(query)]


def waiting(tx: Transaction) -> dict[Stage, int]:
    counts = tx.pairs(tx.select(jobs, "stage", func.count()).where(jobs.c.stage.in_(ACTIVE)).group_by("stage"))
    return {stage: counts.get(stage, 0) for stage in ACTIVE}


def oldest_waits(tx: Transaction) -> dict[Stage, float]:
    """For each stage with jobs, the seconds that its oldest has been there."""
    query = tx.select(jobs, "stage", func.min(jobs.c.updated_at)).where(jobs.c.stage.in_(ACTIVE)).group_by("stage")
    return {Stage(stage): seconds_since(moment) for stage, moment in tx.pairs(query).items()}


def last_step(tx: Transaction) -> int:
    """The furthest step for which a job has been issued."""
    return tx.value(tx.select(jobs, func.max(jobs.c.step))) or 0


def next_open_step(tx: Transaction, prompt_id: str) -> int:
    """The first step whose group may still be sampled from a new revision of the prompt."""
    steps = tx.pairs(tx.select(jobs, "purpose", func.max(jobs.c.step), prompt_id=prompt_id).group_by("purpose"))
    return int(max(steps.get(Purpose.TRAIN, 0) + 1, steps.get(Purpose.EXAMINE, 0)))


def blocking_stage(tx: Transaction) -> Stage | None:
    """What the earliest unfinished step waits for. The learner is to blame only when nothing else is."""
    query = tx.select(jobs, "stage").where(jobs.c.stage.in_(ACTIVE))
    # The + 0 keeps SQLite from walking through all the finished steps.
    stage = tx.value(query.order_by(jobs.c.step + 0, jobs.c.stage == Stage.LEARNER, jobs.c.updated_at).limit(1))
    return Stage(stage) if stage else None


def last_drop_reason(tx: Transaction, step: int) -> str | None:
    query = tx.select(jobs, "reason", stage=Stage.DROPPED, step=step).order_by(jobs.c.attempts.desc())
    reason: str | None = tx.value(query.limit(1))
    return reason


def forget_drops(tx: Transaction, first_step: int) -> None:
    """Let the scheduler issue them again. A failed examination is history, and stays."""
    dropped = tx.select(jobs, "job_key", stage=Stage.DROPPED)
    keys = tx.values(dropped.where(jobs.c.step >= first_step, jobs.c.purpose != Purpose.EXAMINE))
    for table in (verdicts, responses, token_payloads, jobs):
        tx.connection.execute(table.delete().where(*tx.matching(table), table.c.job_key.in_(keys)))


def advance(tx: Transaction, job: Job, stage: Stage, **values: Any) -> bool:
    """Move the job past `stage`. False means that another delivery did so first, and this one must write nothing."""
    changes = {"stage": job.stage_after(stage), "attempts": 0, "reason": None} | values
    return bool(tx.update(jobs, changes, job_key=job.key, stage=stage))


def drop(tx: Transaction, job: Job, stage: Stage, reason: str) -> bool:
    dropped = bool(tx.update(jobs, {"stage": Stage.DROPPED, "reason": reason}, job_key=job.key, stage=stage))
    if dropped and job.purpose is Purpose.EXAMINE:
        history.add_examination(tx, job, Examination(Outcome.FAILED, reason=reason), None)
    return dropped


def record_failure(tx: Transaction, job: Job, stage: Stage, reason: str, limit: int) -> None:
    tx.update(jobs, {"attempts": jobs.c.attempts + 1, "reason": reason}, job_key=job.key, stage=stage)
    if tx.value(tx.select(jobs, "attempts", job_key=job.key)) >= limit:
        drop(tx, job, stage, reason)


def _first_stage(job: Job) -> Stage:
    lacks_rubric = job.revision is None and job.purpose is not Purpose.RUBRIC
    return Stage.DROPPED if lacks_rubric else job.stages[0]

"""The scheduler: issues the plan's jobs as they fall due, resends what the bus lost, and ends the run."""

import asyncio
from typing import NoReturn

from streamrl.concurrency import first_of
from streamrl.messages import SETTLED, Job, Purpose, Stage, job_key
from streamrl.plan import evaluation_jobs
from streamrl.store import history, jobs, runs, training
from streamrl.store.database import Transaction
from streamrl.workers.gauges import report
from streamrl.workers.run import Run
from streamrl.workers.wandb_logging import WandbLog
from streamrl.workers.worker import Doorbell, Worker

RESEND_SECONDS = 5.0


async def work(worker: Worker) -> None:
    bell = Doorbell(worker)
    wandb = WandbLog(worker.run) if worker.run.config.metrics.wandb_project else None
    chores = [_resend(worker), report(worker.run), bell.ring_on_jobs(), bell.ring_on_weights()]
    await first_of(_schedule(worker, bell, wandb), *chores, *([wandb.keep_up()] if wandb else []))


async def _schedule(worker: Worker, bell: Doorbell, wandb: WandbLog | None) -> None:
    store = worker.run.store
    lease = await store.write(runs.take_lease, worker.role)
    while not await store.read(_is_complete, worker.run):
        if due := await store.read(_due_jobs, worker.run):
            await _send(worker, await store.write(jobs.issue, lease, due))
        else:
            await bell.wait()
            # A scheduler that was replaced may never again find a job to issue, and must still leave.
            await store.write(runs.check_lease, lease)
    if wandb:
        await wandb.catch_up(last=True)
    await store.write(runs.finish, lease)


def _due_jobs(tx: Transaction, run: Run) -> list[Job]:
    if not training.published(tx, 1):
        return []
    version = training.version(tx)
    plan = run.current_plan(tx)
    steps = plan.horizon(version)
    heldout = run.heldout if version == 0 or not steps else []
    stages = jobs.stages(tx, version, steps.stop)
    revisions = history.latest_revisions(tx, {*heldout, *(each for step in steps for each in plan.prompts(step))})
    # Training waits until the held-out answers are sampled, so that they come from the starting model.
    sampled = all(stages.get(job_key(Purpose.EVALUATE, 0, each), Stage.ROLLOUT) != Stage.ROLLOUT for each in heldout)
    return [
        *evaluation_jobs(heldout, version, stages, revisions),
        *plan.training_jobs(version, stages, revisions, may_train=sampled),
    ]


def _is_complete(tx: Transaction, run: Run) -> bool:
    version = training.version(tx)
    if version < run.current_plan(tx).steps or all(each.step < version for each in training.kept_checkpoints(tx)):
        return False
    stages = jobs.stages(tx, version, version) | jobs.stages(tx, 0, 0)
    return all(
        stages.get(job_key(Purpose.EVALUATE, at, each)) in SETTLED for each in run.heldout for at in (0, version)
    )


async def _resend(worker: Worker) -> NoReturn:
    while True:
        await _send(worker, await worker.run.store.read(jobs.outstanding))
        await asyncio.sleep(RESEND_SECONDS)


async def _send(worker: Worker, sending: list[tuple[Job, Stage]]) -> None:
    for job, stage in sending:
        await worker.bus.put(job.recipient(stage), job)

"""The scheduler: issues the plan's jobs as they fall due, resends what the bus lost, and ends the run."""

import asyncio
from typing import NoReturn

from streamrl.concurrency import first_of
from streamrl.messages import Job, Purpose, Stage, job_key
from streamrl.plan import evaluation_jobs
from streamrl.store import history, jobs, runs, training
from streamrl.store.database import Transaction
from streamrl.workers.gauges import report
from streamrl.workers.run import Run
from streamrl.workers.wandb_logging import WandbLog
from streamrl.workers.worker import Doorbell, Worker

RESEND_SECONDS = 5.0


async def work(worker: Worker) -> None:
    lease = await worker.run.store.write(runs.take_lease, worker.role)
    bell = Doorbell(worker, lease)
    wandb = WandbLog(worker.run) if worker.run.config.metrics.wandb_project else None
    chores = [_resend(worker), report(worker.run), bell.ring_on_jobs(), bell.ring_on_weights()]
    await first_of(_schedule(worker, lease, bell, wandb), *chores, *([wandb.keep_up()] if wandb else []))


async def _schedule(worker: Worker, lease: runs.Lease, bell: Doorbell, wandb: WandbLog | None) -> None:
    store = worker.run.store
    while not await store.read(_is_complete, worker.run):
        if due := await store.read(_due_jobs, worker.run):
            await _send(worker, await store.write(jobs.issue, lease, due))
        else:
            await bell.wait()
    if wandb:
        await wandb.catch_up(last=True)
    await store.write(runs.finish, lease)


def _due_jobs(tx: Transaction, run: Run) -> list[Job]:
    if not training.published(tx, 1):
        return []
    version = training.version(tx)
    plan = run.current_plan(tx)
    steps = plan.horizon(version)
    due = plan.last_evaluation(version)
    keys = {each: job_key(Purpose.EVALUATE, due, each) for each in run.heldout if due or not version}
    stages = jobs.stages(tx, version, steps.stop) | (jobs.stages(tx, due, due) if keys else {})
    heldout = [each for each, key in keys.items() if key not in stages]
    revisions = history.latest_revisions(tx, {*heldout, *(each for step in steps for each in plan.prompts(step))})
    # Only the first evaluation holds training up, until its answers are sampled from the starting model.
    sampled = version > 0 or all(stages.get(key, Stage.ROLLOUT) != Stage.ROLLOUT for key in keys.values())
    return [
        *evaluation_jobs(heldout, due, stages, revisions),
        *plan.training_jobs(version, stages, revisions, may_train=sampled),
    ]


def _is_complete(tx: Transaction, run: Run) -> bool:
    version = training.version(tx)
    if version < run.current_plan(tx).steps or all(each.step < version for each in training.kept_checkpoints(tx)):
        return False
    stages = jobs.stages(tx, version, version)
    issued = all(job_key(Purpose.EVALUATE, version, each) in stages for each in run.heldout)
    return issued and all(job.purpose is not Purpose.EVALUATE for job, _ in jobs.outstanding(tx))


async def _resend(worker: Worker) -> NoReturn:
    while True:
        await _send(worker, await worker.run.store.read(jobs.outstanding))
        await asyncio.sleep(RESEND_SECONDS)


async def _send(worker: Worker, sending: list[tuple[Job, Stage]]) -> None:
    for job, stage in sending:
        await worker.bus.put(job.recipient(stage), job)

"""The learner: trains on each step's groups, publishes a version, and keeps checkpoints."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

import structlog
from safetensors import SafetensorError

from streamrl import metrics
from streamrl.concurrency import first_of
from streamrl.errors import RunFailedError, first_line
from streamrl.learning.publishing import Publisher, Snapshot
from streamrl.learning.ranks import join_ranks
from streamrl.learning.team import LeadTrainer
from streamrl.learning.trainer import Trainer
from streamrl.messages import Purpose, ScoredGroup, Stage, UpdateStats, Weights, job_key
from streamrl.run_folder import kept_versions
from streamrl.store import jobs, runs, training
from streamrl.store.training import Checkpoint, StepResult
from streamrl.workers.shift import notify
from streamrl.workers.worker import Doorbell, Worker

LOST_GROUPS_LIMIT = 3
IDLE_STEPS_LIMIT = 3
DISK_RETRY_SECONDS = 3

log = structlog.get_logger()


async def work(worker: Worker) -> None:
    lease = await worker.run.store.write(runs.take_lease, worker.role)
    ranks = join_ranks(worker.run.config.train.device, worker.run.config.policy.model)
    learner = Learner(worker, lease, await ranks.device.run(LeadTrainer, worker.run.config, ranks))
    await first_of(learner.learn(), learner.bell.ring_on_jobs())


class Learner:
    def __init__(self, worker: Worker, lease: runs.Lease, trainer: Trainer) -> None:
        self.bell = Doorbell(worker, lease)
        self._worker, self._run, self._store = worker, worker.run, worker.run.store
        self._config = worker.run.config.train
        self._lease = lease
        self._lost_groups = self._idle_steps = 0
        self._trainer, self._device = trainer, trainer.device
        self._publisher = Publisher(trainer, worker.run.config.policy)
        self._unpublished: asyncio.Queue[tuple[StepResult, Snapshot]] = asyncio.Queue()

    async def learn(self) -> None:
        await self._store.write(runs.pin_start, self._trainer.start_digest)
        if not await self._store.glance(training.published, 1):
            folder = await self._write_version(0, await self._device.run(self._publisher.snapshot, 0))
            await self._store.write(training.commit_start, self._lease, folder)
            await self._worker.bus.announce(Weights(0, folder))
        version = await self._recover()
        try:
            await first_of(self._train(version + 1), self._publish())
        except RunFailedError:
            # Only the learner in charge may stop the run.
            await self._store.write(runs.check_lease, self._lease)
            raise

    async def _recover(self) -> int:
        """Load the checkpoint and replay the batch log. Replayed versions are not published again."""
        version = await self._store.read(training.version)
        saved = 0
        for checkpoint in (await self._store.read(training.kept_checkpoints))[:1]:
            folder, saved = self._run.folder.checkpoints.path / checkpoint.folder, checkpoint.step
            await self._device.run(self._trainer.load, folder)
        if version:
            log.info("resuming", checkpoint=saved, replaying=version - saved)
        for step in range(saved + 1, version + 1):
            await self._device.run(self._trainer.step, step, await self._store.read(training.batch, step))
            notify("WATCHDOG=1")
        if version > saved:
            await self._checkpoint(version)
        return version

    async def _train(self, first_step: int) -> None:
        for step in itertools.count(first_step):
            started = time.monotonic()
            plan = await self._store.read(self._run.current_plan)
            if step > plan.steps:
                break
            groups = await self._next_batch(step, plan.prompts(step))
            if not self._worker.shift.begin():
                break
            idle = time.monotonic() - started
            with metrics.JOB_SECONDS.labels(self._worker.role).time():
                stats = await self._device.run(self._trainer.step, step, groups)
            metrics.IDLE_SECONDS.labels(self._worker.role).inc(idle)
            metrics.count_tokens(trained=stats.tokens)
            self._stop_if_nothing_is_learnt(groups, stats)

            await self._unpublished.join()
            snapshot = await self._device.run(self._publisher.snapshot, step)
            every = self._config.snapshot_every
            ends_epoch, is_due = plan.epoch(step + 1) > plan.epoch(step), every and step % every == 0
            keep = "epoch" if ends_epoch else "interval" if is_due else None
            result = StepResult(step, plan.epoch(step), groups, stats, time.monotonic() - started, idle, keep)
            self._unpublished.put_nowait((result, snapshot))
            del snapshot
            if step % self._config.checkpoint_every == 0 or step == plan.steps:
                await self._unpublished.join()
                await self._checkpoint(step)
        await self._unpublished.join()

    async def _next_batch(self, step: int, prompts: list[str]) -> list[ScoredGroup]:
        """Waits for every group of the step, however slow: dropping stragglers would bias against long answers."""
        keys = [job_key(Purpose.TRAIN, step, prompt_id) for prompt_id in prompts]
        while True:
            stages = await self._store.glance(jobs.stages, step, step)
            if all(stages.get(key) in (Stage.LEARNER, Stage.DROPPED) for key in keys):
                break
            await self.bell.wait()
        await self._stop_on_an_outage(step, sum(stages[key] is Stage.DROPPED for key in keys), len(keys))
        await self._store.write(training.log_batch, self._lease, step, keys, self._config.max_lag)
        return await self._store.read(training.batch, step)

    async def _stop_on_an_outage(self, step: int, dropped: int, planned: int) -> None:
        """Before the batch is logged, so that a resume can try its prompts again."""
        self._lost_groups = self._lost_groups + dropped if 2 * dropped > planned else 0
        if self._lost_groups >= min(LOST_GROUPS_LIMIT, self._run.plan.groups):
            await self._unpublished.join()
            reason = await self._store.read(jobs.last_drop_reason, step)
            raise RunFailedError(f"{dropped} of step {step}'s {planned} groups failed; a resume retries them: {reason}")

    def _stop_if_nothing_is_learnt(self, groups: list[ScoredGroup], stats: UpdateStats) -> None:
        all_masked = self._config.truncated == "mask" and all(r.truncated for g in groups for r in g.group.rollouts)
        idle = not stats.updates and (stats.skipped_updates or all_masked)
        self._idle_steps = self._idle_steps + 1 if idle else 0
        if self._idle_steps == min(IDLE_STEPS_LIMIT, self._run.plan.steps):
            cause = "gradients are not finite" if stats.skipped_updates else "every rollout is truncated, and masked"
            raise RunFailedError(f"no update in {self._idle_steps} steps running: {cause}")

    async def _publish(self) -> NoReturn:
        """Runs beside the next step, so that writing weights does not stall training."""
        shelf = self._run.folder.weights
        while True:
            result, snapshot = await self._unpublished.get()
            step = result.step
            folder = await self._write_version(step, snapshot)
            del snapshot
            await self._store.write(training.commit_step, self._lease, result, folder)
            await self._worker.bus.announce(Weights(step, folder))
            kept = await self._store.read(
                training.kept_weights, kept_versions(self._config.max_lag), self._config.keep_snapshots
            )
            await asyncio.to_thread(shelf.prune, [each.folder for each in kept], self._lease.number)
            log.info("trained", step=step, groups=len(result.groups), seconds=round(result.seconds, 2))
            self._worker.shift.end()
            self._unpublished.task_done()

    async def _checkpoint(self, step: int) -> None:
        """The older checkpoints go only once the store names the new one."""
        checkpoint = Checkpoint(
            step, await self._when_there_is_room(partial(self._device.run, self._write_checkpoint, step))
        )
        kept = await self._store.write(
            training.commit_checkpoint, self._lease, checkpoint, self._config.keep_checkpoints
        )
        await asyncio.to_thread(self._run.folder.checkpoints.prune, [each.folder for each in kept], self._lease.number)

    async def _write_version(self, version: int, snapshot: Snapshot) -> str:
        shelf = self._run.folder.weights
        previous = next((shelf.path / each.folder for each in await self._store.glance(training.published, 1)), None)

        def write() -> str:
            with shelf.writing(version, self._lease.number) as folder:
                self._publisher.write(snapshot, folder, previous)
            return folder.name

        return await self._when_there_is_room(partial(asyncio.to_thread, write))

    async def _when_there_is_room(self, write: Callable[[], Awaitable[str]]) -> str:
        """A full disk is waited out, within the run's stall deadline. Ranks cannot retry alone, and restart instead."""
        while True:
            try:
                return await write()
            except (OSError, SafetensorError) as error:
                if join_ranks(self._config.device, self._run.config.policy.model).count > 1:
                    raise
                log.warning("cannot write to the run's folder; trying again", error=first_line(error))
                await asyncio.sleep(DISK_RETRY_SECONDS)

    def _write_checkpoint(self, step: int) -> str:
        with self._run.folder.checkpoints.writing(step, self._lease.number) as folder:
            self._trainer.save(folder)
        return folder.name

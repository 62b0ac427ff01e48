"""The learner: trains on each step's groups, publishes a version, and keeps checkpoints."""

import asyncio
import time

import structlog

from streamrl import metrics
from streamrl.concurrency import all_of, first_of
from streamrl.errors import FatalError, RunFailedError
from streamrl.hub import model_folder
from streamrl.learning.trainer import Trainer
from streamrl.messages import Purpose, ScoredGroup, Stage, Weights, job_key
from streamrl.modeling.devices import open_device
from streamrl.modeling.weights import NamedWeights, write_model
from streamrl.store import jobs, runs, training
from streamrl.store.training import Checkpoint, StepResult
from streamrl.workers.worker import Doorbell, Worker

# An engine always asks for the latest version; the older ones are for loads still under way.
KEPT_VERSIONS = 3
EMPTY_STEPS_LIMIT = 3

log = structlog.get_logger()


async def work(worker: Worker) -> None:
    lease = await worker.run.store.write(runs.take_lease, worker.role)
    device = open_device(worker.run.config.train.device)
    learner = Learner(worker, lease, await device.run(Trainer, worker.run.config, device))
    await first_of(learner.learn(), learner.bell.ring_on_jobs())


class Learner:
    def __init__(self, worker: Worker, lease: runs.Lease, trainer: Trainer) -> None:
        self.bell = Doorbell(worker)
        self._worker, self._run, self._store = worker, worker.run, worker.run.store
        self._config = worker.run.config.train
        self._lease = lease
        self._trainer, self._device = trainer, trainer.device
        self._unpublished: asyncio.Queue[tuple[StepResult, NamedWeights]] = asyncio.Queue()

    async def learn(self) -> None:
        version = await self._recover()
        steps = range(version + 1, self._run.plan.steps + 1)
        await all_of(self._train(steps), self._publish(steps))

    async def _recover(self) -> int:
        """Load the checkpoint and replay the batch log. Replayed versions are not published again."""
        version = await self._store.read(training.version)
        saved = 0
        for checkpoint in (await self._store.read(training.kept_checkpoints))[:1]:
            folder, saved = self._run.folder.checkpoints.path / checkpoint.folder, checkpoint.step
            if not folder.is_dir():
                raise FatalError(f"the checkpoint {folder} is missing; every worker needs the same run.dir")
            await self._device.run(self._trainer.load, folder)
        if version:
            log.info("resuming", checkpoint=saved, replaying=version - saved)
        for step in range(saved + 1, version + 1):
            await self._device.run(self._trainer.step, step, await self._store.read(training.batch, step))
        if version > saved:
            await self._checkpoint(version)
        return version

    async def _train(self, steps: range) -> None:
        for step in steps:
            started = time.monotonic()
            groups = await self._next_batch(step)
            idle = time.monotonic() - started
            with metrics.JOB_SECONDS.labels(self._worker.role).time():
                stats = await self._device.run(self._trainer.step, step, groups)
            metrics.IDLE_SECONDS.labels(self._worker.role).inc(idle)
            metrics.count_tokens(trained=stats.tokens)

            await self._unpublished.join()
            weights = await self._device.run(self._trainer.serving_weights)
            result = StepResult(step, self._run.plan.epoch(step), groups, stats, time.monotonic() - started, idle)
            self._unpublished.put_nowait((result, weights))
            if step % self._config.checkpoint_every == 0 or step == steps[-1]:
                await self._unpublished.join()
                await self._checkpoint(step)

    async def _next_batch(self, step: int) -> list[ScoredGroup]:
        """Waits for every group of the step, however slow: dropping stragglers would bias against long answers."""
        keys = [job_key(Purpose.TRAIN, step, prompt_id) for prompt_id in self._run.plan.prompts(step)]
        while True:
            stages = await self._store.read(jobs.stages, step, step)
            if all(stages.get(key) in (Stage.LEARNER, Stage.DROPPED) for key in keys):
                break
            await self.bell.wait()
        await self._store.write(training.log_batch, self._lease, step, keys, self._config.max_lag)
        return await self._store.read(training.batch, step)

    async def _publish(self, steps: range) -> None:
        """Runs beside the next step, so that writing weights does not stall training."""
        shelf, empty_steps = self._run.folder.weights, 0
        for step in steps:
            result, weights = await self._unpublished.get()
            folder = await asyncio.to_thread(self._write_weights, step, weights)
            del weights
            await self._store.write(training.commit_step, self._lease, result, folder)
            await self._worker.bus.announce(Weights(step, folder))
            kept = await self._store.read(training.published, KEPT_VERSIONS)
            await asyncio.to_thread(shelf.prune, [each.folder for each in kept], self._lease.number)

            diverged = result.stats.skipped_updates and not result.stats.updates
            empty_steps = empty_steps + 1 if diverged or not result.groups else 0
            if empty_steps == min(EMPTY_STEPS_LIMIT, self._run.plan.steps):
                cause = "gradients are not finite" if result.groups else await self._store.read(jobs.last_drop_reason)
                raise RunFailedError(f"nothing could be trained in {empty_steps} steps running: {cause}")
            self._unpublished.task_done()

    async def _checkpoint(self, step: int) -> None:
        """The older checkpoints go only once the store names the new one."""
        checkpoint = Checkpoint(step, await self._device.run(self._write_checkpoint, step))
        kept = await self._store.write(
            training.commit_checkpoint, self._lease, checkpoint, self._config.keep_checkpoints
        )
        await asyncio.to_thread(self._run.folder.checkpoints.prune, [each.folder for each in kept], self._lease.number)

    def _write_weights(self, step: int, weights: NamedWeights) -> str:
        with self._run.folder.weights.writing(step, self._lease.number) as folder:
            write_model(folder, weights, model_folder(self._run.config.policy.model, weights=False))
        return folder.name

    def _write_checkpoint(self, step: int) -> str:
        with self._run.folder.checkpoints.writing(step, self._lease.number) as folder:
            self._trainer.save(folder)
        return folder.name

"""What every worker has to hand, and the loop that feeds it jobs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import structlog

from streamrl import metrics
from streamrl.bus.base import Bus, Delivery
from streamrl.concurrency import all_of, first_of
from streamrl.engines.pool import Engines
from streamrl.errors import BadReplyError, ContextOverflowError, FatalError, first_line
from streamrl.messages import Job, Role, Stage
from streamrl.seeds import derive_seed
from streamrl.store import jobs, runs
from streamrl.workers.run import Run
from streamrl.workers.shift import Shift

POLL_SECONDS = 1.0
RETRY_SECONDS = 5.0

Handler = Callable[[Job], Coroutine[Any, Any, None]]

log = structlog.get_logger()


@dataclass(frozen=True)
class Worker:
    role: Role
    run: Run
    bus: Bus
    engines: Engines
    shift: Shift
    _restarts_left: dict[asyncio.Timeout, int] = field(default_factory=dict)

    def seed(self, *parts: str | int) -> int:
        return derive_seed(self.run.config.run.seed, self.role.value, *parts)

    async def serve(self, handle: Handler, at_once: int) -> None:
        """Take jobs until cancelled. `handle` must commit a job's result, which moves it to its next stage."""
        taking = asyncio.Lock()

        async def lane() -> None:
            while not self.shift.over:
                # One pull at a time, so that workers share a queue evenly and hold no job that they cannot start.
                async with taking:
                    delivery = await self.bus.take(self.role)
                if not self.shift.begin():
                    await delivery.release()
                    return
                try:
                    await first_of(self._deliver(delivery, handle), delivery.hold())
                except BaseException:
                    await delivery.release()
                    raise
                finally:
                    self.shift.end()

        await all_of(*(lane() for _ in range(at_once)))

    async def _deliver(self, delivery: Delivery, handle: Handler) -> None:
        """Commit, publish, then acknowledge. A repeat finds the work done, and passes on what the store holds."""
        job, store, mine = delivery.job, self.run.store, Stage(self.role)
        stage = await store.glance(jobs.stage_of, job)
        if stage is mine:
            await self._attempt(job, handle)
            stage = await store.glance(jobs.stage_of, job)
        else:
            metrics.JOBS.labels(self.role, "repeated").inc()
        if stage is mine:
            await delivery.release(RETRY_SECONDS)
            return
        if stage:
            await self.bus.put(job.recipient(stage), job)
        await delivery.ack()

    async def _attempt(self, job: Job, handle: Handler) -> None:
        config = self.run.config.run
        try:
            with metrics.JOB_SECONDS.labels(self.role).time():
                async with self._deadline(config.job_seconds):
                    await handle(job)
            metrics.JOBS.labels(self.role, "done").inc()
        except FatalError:
            raise
        except Exception as error:
            reason = f"{self.role}: " + ("run.job_seconds passed" if type(error) is TimeoutError else first_line(error))
            log.warning("a job failed", job=job.key, prompt=job.prompt_id, reason=reason)
            metrics.JOBS.labels(self.role, "failed").inc()
            # A bad reply has had its own attempts already.
            limit = 1 if isinstance(error, ContextOverflowError | BadReplyError) else config.job_attempts
            await self.run.store.write(jobs.record_failure, job, Stage(self.role), reason, limit)

    @asynccontextmanager
    async def _deadline(self, seconds: float) -> AsyncIterator[None]:
        """Jobs queue inside an engine, in any order, so a job's clock starts again when another finishes.

        That happens only as often as there can be jobs ahead of it, so one that hangs still runs out.
        """
        config = self.run.config
        async with asyncio.timeout(seconds) as deadline:
            self._restarts_left[deadline] = max(config.policy.jobs, config.judge.jobs, config.tutor.jobs)
            try:
                yield
                for other, left in self._restarts_left.items():
                    if left and not other.expired():
                        self._restarts_left[other] -= 1
                        other.reschedule(asyncio.get_running_loop().time() + seconds)
            finally:
                del self._restarts_left[deadline]


class Doorbell:
    """For the scheduler and the learner, a message only says that the store is worth another look."""

    def __init__(self, worker: Worker, lease: runs.Lease) -> None:
        self._worker, self._lease = worker, lease
        self._rung = asyncio.Event()

    async def ring_on_jobs(self) -> NoReturn:
        while True:
            delivery = await self._worker.bus.take(self._worker.role)
            self._rung.set()
            await delivery.ack()

    async def ring_on_weights(self) -> None:
        async for _ in self._worker.bus.announcements():
            self._rung.set()

    async def wait(self) -> None:
        """Returns soon even without a ring, since messages can be lost."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._rung.wait()
        self._rung.clear()
        # One that was replaced would otherwise wait for ever for what its successor has done.
        await self._worker.run.store.glance(runs.check_lease, self._lease, lock=False)

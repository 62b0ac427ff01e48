"""Running workers in this process until their run ends, with metrics and a deadline on stalls."""

import asyncio
import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

import structlog
from prometheus_client import start_http_server

from streamrl import metrics
from streamrl.bus.base import Bus
from streamrl.concurrency import all_of, first_of
from streamrl.engines.pool import Engines
from streamrl.errors import FatalError, RunFailedError, TryAgainError
from streamrl.messages import Role
from streamrl.store import heartbeats, reports, runs
from streamrl.workers.run import Run
from streamrl.workers.shift import Shift, notify
from streamrl.workers.stillness import Stillness
from streamrl.workers.worker import Worker

WATCH_SECONDS = 0.5


async def host(run: Run, bus: Bus, roles: Sequence[Role], engines: Engines, shift: Shift | None = None) -> None:
    shift = shift or Shift()
    notify("READY=1")
    if (await run.store.read(runs.get)).state is runs.State.FINISHED:
        return
    with _serving_metrics(run, roles[0] if len(roles) == 1 else "train") as url:
        try:
            await first_of(
                _until_ended(run, roles), _work(run, bus, roles, engines, shift), _beat(run, roles, url, shift)
            )
        except RunFailedError as error:
            await run.store.write(runs.fail, str(error))
            await asyncio.sleep(run.config.metrics.linger_seconds)
            raise


async def _beat(run: Run, roles: Sequence[Role], url: str, shift: Shift) -> NoReturn:
    while True:
        beat = heartbeats.Heartbeat(_process_name(), list(roles), url, shift.engine_versions())
        await run.store.write(heartbeats.record, beat)
        await asyncio.sleep(heartbeats.EVERY_SECONDS)


def _process_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}"


async def _work(run: Run, bus: Bus, roles: Sequence[Role], engines: Engines, shift: Shift) -> NoReturn:
    # By name, so that only a process with a learner imports torch for it.
    modules = {role: import_module(f"streamrl.workers.{role}") for role in roles}

    async def start(role: Role) -> None:
        metrics.current_role.set(role.value)
        structlog.contextvars.bind_contextvars(role=role.value)
        await modules[role].work(Worker(role, run, bus, engines, shift))

    await all_of(*map(start, roles))
    # Only the end of the run ends a process, so that a supervisor can read exit code 0 as finished.
    while True:
        await asyncio.Event().wait()


async def _until_ended(run: Run, roles: Sequence[Role]) -> None:
    stillness, agreed = Stillness(), await run.store.read(runs.terms)
    while True:
        terms, progress = await run.store.read(lambda tx: (runs.terms(tx), reports.progress(tx)))
        if terms != agreed:
            raise TryAgainError("the scheduler has resumed the run with other settings; start this worker again")
        if progress.state is runs.State.FINISHED:
            return
        if progress.state is runs.State.FAILED:
            raise FatalError(progress.reason)
        blocker, still = progress.blocking_stage or Role.SCHEDULER, stillness.seconds(progress)
        # systemd restarts a worker that holds up the run for its whole watchdog period, and only that one.
        if not still or blocker not in roles:
            notify("WATCHDOG=1")
        if still > run.config.run.stall_seconds:
            raise RunFailedError(
                f"no progress for {run.config.run.stall_seconds:g} s after step {progress.step}; "
                f"the run is waiting for its {blocker} worker"
            )
        await asyncio.sleep(WATCH_SECONDS)


@contextmanager
def _serving_metrics(run: Run, name: str) -> Iterator[str]:
    """Serve /metrics, and list the address in the run's folder, in the format of Prometheus's file discovery."""
    config = run.config.metrics
    try:
        server, _ = start_http_server(config.port, config.host, metrics.RunCollector(run.store.run_id))
    except OSError as error:
        raise FatalError(
            f"cannot serve metrics on {config.host}:{config.port}: {error.strerror}; change metrics.port"
        ) from None
    reachable = socket.gethostname() if config.host in ("0.0.0.0", "::") else config.host
    labels = {"worker": name}
    listing = run.folder.metrics / f"{name}-{_process_name()}.json"
    listing.parent.mkdir(exist_ok=True)
    draft = listing.with_suffix(".new")
    draft.write_text(json.dumps([{"targets": [f"{reachable}:{server.server_port}"], "labels": labels}]))
    draft.replace(listing)
    try:
        yield f"http://{reachable}:{server.server_port}/metrics"
    finally:
        listing.unlink(missing_ok=True)
        server.shutdown()
        server.server_close()

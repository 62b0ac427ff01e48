"""Running workers in this process until their run ends, with metrics and a deadline on stalls."""

import asyncio
import json
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import structlog
from prometheus_client import start_http_server

from streamrl import metrics
from streamrl.bus.base import Bus
from streamrl.concurrency import all_of, first_of
from streamrl.engines.pool import Engines
from streamrl.errors import FatalError, RunFailedError
from streamrl.messages import Role
from streamrl.store import reports, runs
from streamrl.workers.run import Run
from streamrl.workers.worker import Worker

WATCH_SECONDS = 0.5


async def host(run: Run, bus: Bus, roles: Sequence[Role], engines: Engines) -> None:
    if (await run.store.read(runs.get)).state is runs.State.FINISHED:
        return
    try:
        await first_of(_until_ended(run), _work(run, bus, roles, engines))
    except RunFailedError as error:
        await run.store.write(runs.fail, str(error))
        raise


async def _work(run: Run, bus: Bus, roles: Sequence[Role], engines: Engines) -> None:
    # By name, so that only a process with a learner imports torch for it.
    modules = {role: import_module(f"streamrl.workers.{role}") for role in roles}

    async def start(role: Role) -> None:
        metrics.current_role.set(role.value)
        structlog.contextvars.bind_contextvars(role=role.value)
        await modules[role].work(Worker(role, run, bus, engines))

    await all_of(*map(start, roles))


async def _until_ended(run: Run) -> None:
    seen, since = None, time.monotonic()
    while True:
        progress = await run.store.read(reports.progress)
        if progress.state is runs.State.FINISHED:
            return
        if progress.state is runs.State.FAILED:
            raise FatalError(progress.reason)
        if (now := (progress.step, progress.waiting)) != seen:
            seen, since = now, time.monotonic()
        elif time.monotonic() - since > run.config.run.stall_seconds:
            raise RunFailedError(
                f"no progress for {run.config.run.stall_seconds:g} s after step {progress.step}; "
                f"the run is waiting for its {progress.blocking_stage or Role.SCHEDULER} worker"
            )
        await asyncio.sleep(WATCH_SECONDS)


@contextmanager
def serving_metrics(run: Run, name: str) -> Iterator[None]:
    """Serve /metrics, and list the address in the run's folder, in the format of Prometheus's file discovery."""
    config = run.config.metrics
    try:
        server, _ = start_http_server(config.port, config.host)
    except OSError as error:
        raise FatalError(
            f"cannot serve metrics on {config.host}:{config.port}: {error.strerror}; change metrics.port"
        ) from None
    reachable = socket.gethostname() if config.host in ("0.0.0.0", "::") else config.host
    labels = {"run": run.store.run_id, "worker": name}
    listing = run.folder.metrics / f"{name}-{socket.gethostname()}-{os.getpid()}.json"
    listing.parent.mkdir(exist_ok=True)
    draft = listing.with_suffix(".new")
    draft.write_text(json.dumps([{"targets": [f"{reachable}:{server.server_port}"], "labels": labels}]))
    draft.replace(listing)
    try:
        yield
    finally:
        listing.unlink(missing_ok=True)
        server.shutdown()
        server.server_close()

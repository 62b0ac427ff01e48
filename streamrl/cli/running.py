"""The commands that run workers: train, up and worker."""

import asyncio
import logging
import os
import shutil
import signal
import traceback
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import structlog

from streamrl.bus.base import Bus
from streamrl.bus.jetstream import JetStreamBus
from streamrl.bus.memory import MemoryBus
from streamrl.cli import progress, reporting, serving, supervisor, terminal
from streamrl.concurrency import first_of
from streamrl.config import MODEL_ROLES, Config
from streamrl.config_files import load_config
from streamrl.engines.pool import Engines
from streamrl.engines.remote.server import ServerDownError, key_of
from streamrl.errors import FatalError, first_line
from streamrl.hub import bytes_to_download, model_folder
from streamrl.messages import Role
from streamrl.plan import NO_END
from streamrl.run_folder import RunFolder, alone_in
from streamrl.store import runs
from streamrl.workers.hosting import host
from streamrl.workers.run import Run, join_run, open_run
from streamrl.workers.shift import Shift

SHIFT = Shift()
MODELS_OF = {Role.ROLLOUT: ["policy"], Role.JUDGE: ["judge"], Role.TUTOR: ["tutor", "writer"]}


async def train(source: str, overrides: Sequence[str]) -> Run:
    config = load_config(source, overrides)
    if config.train.ranks > 1:
        raise FatalError("train.device names several devices, which takes several processes; use streamrl up")
    return await _lead(config, partial(_host, roles=list(Role)))


async def up(source: str, overrides: Sequence[str]) -> None:
    config = load_config(source, overrides)
    nats_server = None if config.bus.url else supervisor.find_nats_server()
    await _lead(config, lambda run: supervisor.supervise(run, source, overrides, nats_server))


async def worker(role: Role, source: str, overrides: Sequence[str]) -> None:
    terminal.configure_logging(logging.INFO)
    config = load_config(source, overrides)
    if not config.bus.url:
        raise FatalError("a worker needs a NATS server; set bus.url or STREAMRL_BUS_URL")
    if role is Role.LEARNER and "WORLD_SIZE" in os.environ:
        await _rank(config)
    elif role is Role.LEARNER and config.train.ranks > 1:
        await supervisor.run_ranks(config, source, overrides)
    else:
        await _work_as(role, config)


async def _work_as(role: Role, config: Config) -> None:
    for settings in (getattr(config, name) for name in MODELS_OF.get(role, ())):
        # Refused by the server later, this worker would stop the whole run.
        if settings.starts_servers and not key_of(settings):
            raise FatalError(f"{settings.key_variable} is not set; give this worker the key that its servers have")
    await _check_bus(config)
    run = await asyncio.to_thread(open_run if role is Role.SCHEDULER else join_run, config)
    SHIFT.drain_seconds = config.run.drain_seconds
    await _host(run, [role])


async def _rank(config: Config) -> None:
    from streamrl.learning import team
    from streamrl.learning.ranks import join_ranks

    ranks = join_ranks(config.train.device, config.policy.model)
    if ranks.rank:
        # On SIGTERM, stay for as long as rank 0 may need this one to finish its step.
        SHIFT.drain_seconds = config.run.drain_seconds
        SHIFT.begin()
        await ranks.device.run(team.follow, config, ranks)
    else:
        with supervisor.passing_on_mistakes():
            await _work_as(Role.LEARNER, config)
        await ranks.device.run(team.dismiss, ranks)


def until_stopped(command: Coroutine[Any, Any, object]) -> None:
    """Run a command. On a signal it hands back its jobs, and on any early end it leaves without waiting for threads."""

    async def main() -> None:
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

        async def signalled() -> signal.Signals:
            if (number := await signals.get()) == signal.SIGTERM:
                await SHIFT.drain()
            return signal.Signals(number)

        try:
            if isinstance(received := await first_of(command, signalled()), signal.Signals):
                terminal.exit_now(128 + received, "Stopped. Nothing that was saved is lost.")
        except FatalError as error:
            terminal.exit_now(error.exit_code, f"error: {error}")
        except Exception as error:
            traceback.print_exc()
            terminal.exit_now(1, f"crashed: {first_line(error)}")

    asyncio.run(main())


async def _lead(config: Config, work: Callable[[Run], Coroutine[Any, Any, None]]) -> Run:
    """What train and up share: the checks, the inference servers, the progress bar and the summary."""
    await _check_bus(config)
    folder = RunFolder(config.run.dir)
    folder.create()
    with alone_in(folder.path, folder.locks / "leader.lock"):
        await serving.check_servers(config)
        run = await asyncio.to_thread(open_run, config)
        shutil.rmtree(run.folder.metrics, ignore_errors=True)
        length = run.plan.steps if run.plan.steps < NO_END else "unlimited"
        terminal.say(f"{run.folder.path}: {length} steps of {config.policy.model}", "bold")
        if (await run.store.read(runs.get)).state is not runs.State.FINISHED:
            await asyncio.to_thread(_download_models, config)
            await serving.with_servers(config, _once_served(run, work))
    reporting.summary(run.store, run.folder)
    return run


def _download_models(config: Config) -> None:
    roles = (getattr(config, role) for role in MODEL_ROLES)
    models = dict.fromkeys(each.model for each in roles if each is config.policy or not each.urls)
    sizes = {model: bytes_to_download(model) for model in models}
    if missing := [f"{model} ({size / 1e9:.1f} GB)" for model, size in sizes.items() if size]:
        terminal.say(f"Downloading {sum(sizes.values()) / 1e9:.1f} GB, once: {', '.join(missing)}")
    for model in sizes:
        model_folder(model, weights=True)


async def _once_served(run: Run, work: Callable[[Run], Coroutine[Any, Any, None]]) -> None:
    try:
        for role in MODEL_ROLES:
            await serving.check_context(run.config, role)
    except (FatalError, ServerDownError) as problem:
        # Real prompts may never reach the worst case, and one that does fails on its own.
        structlog.get_logger().warning("the longest requests may not fit", cause=str(problem))
    await progress.showing(run, partial(work, run))


async def _check_bus(config: Config) -> None:
    if config.bus.url:
        await (await JetStreamBus.connect(config.bus, "check")).aclose()


async def _host(run: Run, roles: Sequence[Role]) -> None:
    config = run.config.bus
    bus: Bus = await JetStreamBus.connect(config, run.store.run_id) if config.url else MemoryBus()
    async with aclosing(bus), aclosing(Engines()) as engines:
        await host(run, bus, roles, engines, SHIFT)
    if Role.ROLLOUT in roles:
        await serving.release_servers(run.config, run.store.run_id)

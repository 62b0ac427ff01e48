"""Child processes that end when their parent does, however it ends."""

import asyncio
import ctypes
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import structlog

from streamrl.concurrency import first_of
from streamrl.errors import FATAL_EXIT_CODE, FatalError

STOP_SECONDS = 10
QUICK_DEATHS_LIMIT = 5
STEADY_SECONDS = 600
LOG_BYTES = 64 * 2**20
LOG_CHECK_SECONDS = 10
PR_SET_PDEATHSIG = 1

log = structlog.get_logger()


@asynccontextmanager
async def child(
    command: Sequence[str], environment: Mapping[str, str], output_file: Path | None, stop_seconds: float = STOP_SECONDS
) -> AsyncIterator[asyncio.subprocess.Process]:
    if output_file:
        output_file.parent.mkdir(parents=True, exist_ok=True)
    # On Linux the kernel ends the child even if this process is killed outright. SIGTERM lets a server stop its own.
    bind = partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGTERM) if sys.platform == "linux" else None
    with output_file.open("ab") if output_file else nullcontext() as output:
        process = await asyncio.create_subprocess_exec(
            *command,
            env={**os.environ, **environment},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=bind,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), stop_seconds)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def keep_running(
    command: Sequence[str], environment: Mapping[str, str], output: Path, *, may_finish: bool
) -> None:
    quick_deaths = 0
    while True:
        started = time.monotonic()
        async with child(command, environment, output) as process:
            code = await first_of(process.wait(), _rotate(output))
        if code == 0 and may_finish:
            return
        quick_deaths = quick_deaths + 1 if time.monotonic() - started < STEADY_SECONDS else 1
        if code == FATAL_EXIT_CODE or quick_deaths == QUICK_DEATHS_LIMIT:
            raise FatalError(f"{output.stem} stopped: {last_line(output).removeprefix('error: ')} (see {output})")
        log.warning("a process died, and is being restarted", process=output.stem, code=code, log=str(output))
        await asyncio.sleep(1)


async def _rotate(output: Path) -> NoReturn:
    """By copying, since the child keeps the file open. It writes there itself, so that it never waits for a reader."""
    while True:
        await asyncio.sleep(LOG_CHECK_SECONDS)
        with suppress(OSError):
            if output.stat().st_size > LOG_BYTES:
                await asyncio.to_thread(shutil.copyfile, output, f"{output}.1")
                os.truncate(output, 0)


def streamrl_command(words: Sequence[str], overrides: Sequence[str]) -> list[str]:
    return [sys.executable, "-P", "-m", "streamrl", *words, *(f"--set={override}" for override in overrides)]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def last_line(output_file: Path) -> str:
    with output_file.open("rb") as file:
        file.seek(max(output_file.stat().st_size - 4096, 0))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]

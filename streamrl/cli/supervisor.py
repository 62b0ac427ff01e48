"""`streamrl up`: a process for each worker, restarted if it dies, and a private NATS server if none is named."""

import asyncio
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from streamrl.cli.processes import STOP_SECONDS, child, is_listening, keep_running, streamrl_command
from streamrl.concurrency import all_of, first_of
from streamrl.config import Config
from streamrl.config_files import URL_VARIABLES
from streamrl.errors import FATAL_EXIT_CODE, FatalError, TryAgainError
from streamrl.messages import Role
from streamrl.workers.run import Run

NATS_START_SECONDS = 15
MISTAKE_FILE = "STREAMRL_MISTAKE_FILE"


def find_nats_server() -> str:
    # Debian puts it in /usr/sbin, which is not on an ordinary user's PATH.
    if path := shutil.which("nats-server", path=os.environ.get("PATH", "") + os.pathsep + "/usr/sbin"):
        return path
    raise FatalError("nats-server is not installed; install it (apt install nats-server), or set bus.url")


async def supervise(run: Run, source: str, overrides: Sequence[str], nats_server: str | None) -> None:
    if not nats_server:
        await _run_workers(run, source, overrides, run.config.bus.url)
        return
    port, token = _free_port(), "t" + secrets.token_hex(16)

    async def workers_once_listening() -> None:
        await _wait_for_port(port, run.folder.logs / "nats.log")
        await _run_workers(run, source, overrides, f"nats://{token}@127.0.0.1:{port}")

    await first_of(workers_once_listening(), _run_nats(run, nats_server, port, token))


async def _run_nats(run: Run, program: str, port: int, token: str) -> None:
    # Starting empty spares the wait for a dead run's deliveries to expire; the scheduler resends every job.
    folder = run.folder.path / "nats"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "nats.conf").write_text("authorization { token: $STREAMRL_NATS_TOKEN }\n")
    command = [program, "-c", str(folder / "nats.conf"), "-js", "-sd", str(folder), "-a", "127.0.0.1", "-p", str(port)]
    await keep_running(command, {"STREAMRL_NATS_TOKEN": token}, run.folder.logs / "nats.log", may_finish=False)


async def _run_workers(run: Run, source: str, overrides: Sequence[str], bus_url: str) -> None:
    config = run.config
    environment = {URL_VARIABLES["bus.url"]: bus_url, URL_VARIABLES["store.url"]: config.store.url}
    # Workers share the cores, and an idle OpenMP thread that spins takes them from the others.
    environment["OMP_WAIT_POLICY"] = os.environ.get("OMP_WAIT_POLICY", "PASSIVE")
    replicas = [(role, number) for role in Role for number in range(1, getattr(config.workers, role, 1) + 1)]
    workers = []
    for index, (role, number) in enumerate(replicas):
        settings = [
            *overrides,
            "run.drain_seconds=0",
            f"metrics.port={config.metrics.port and config.metrics.port + index}",
        ]
        command = streamrl_command(["worker", role, source], settings)
        workers.append(keep_running(command, environment, run.folder.logs / f"{role}-{number}.log", may_finish=True))
    await all_of(*workers)


async def run_ranks(config: Config, source: str, overrides: Sequence[str]) -> None:
    """A rank for each of the learner's devices. If one dies, all are ended, and this process with them."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    # The ranks meet as under torchrun, but its store listens on every interface, whatever address it is given.
    listener = socket.create_server(("127.0.0.1", 0))
    port, count = listener.getsockname()[1], config.train.ranks
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    command = streamrl_command(["worker", "learner", source], overrides)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")

    async def run(rank: int) -> None:
        environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), MISTAKE_FILE: mistake.name}
        async with child(command, environment, None, STOP_SECONDS + config.run.drain_seconds) as process:
            if await process.wait():
                raise TryAgainError("a rank of the learner died")

    with NamedTemporaryFile("r") as mistake:
        try:
            await all_of(*map(run, range(count)))
        except TryAgainError as death:
            raise (FatalError(message) if (message := mistake.read()) else death) from None


@contextmanager
def passing_on_mistakes() -> Iterator[None]:
    """Rank 0's mistake brings the others down, and their deaths alone would be answered with a restart."""
    try:
        yield
    except FatalError as error:
        if error.exit_code == FATAL_EXIT_CODE and (file := os.environ.get(MISTAKE_FILE)):
            Path(file).write_text(str(error))
        raise


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


async def _wait_for_port(port: int, output: Path) -> None:
    deadline = time.monotonic() + NATS_START_SECONDS
    while time.monotonic() < deadline:
        if is_listening(port):
            return
        await asyncio.sleep(0.05)
    raise FatalError(f"nats-server did not start; see {output}")

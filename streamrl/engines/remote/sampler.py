"""The policy on inference servers, kept at the latest weights.

A server's label is the shared state of all the workers that use it. It is set only after a probe has passed, and is
read before and after each group, so no rollout counts that touched weights which were not proven.
"""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import AsyncFileLock

from streamrl import metrics
from streamrl.concurrency import all_of
from streamrl.engines.base import Sampling
from streamrl.engines.remote.replicas import Replicas
from streamrl.engines.remote.server import RejectedError, ServerDownError, ServerFaultError
from streamrl.engines.remote.token_server import TokenServer
from streamrl.errors import RunFailedError
from streamrl.messages import Rollout
from streamrl.probes import Probe, ProbeError
from streamrl.seeds import digest

SETTLE_SECONDS = 2.0
UPDATING = -1
UNCLAIMED = "default"
# A run whose id starts so gives way to any other.
DOCTOR = "doctor."


class Label(NamedTuple):
    run_id: str
    lineage: str
    """The same for as long as the server has held nothing but this run's proven weights."""
    version: int
    """UPDATING while weights are being loaded and probed."""

    def __str__(self) -> str:
        return f"{self.run_id}/{self.lineage}/{self.version}"

    @classmethod
    def parse(cls, text: str) -> "Label | None":
        with suppress(ValueError):
            run_id, lineage, version = text.split("/")
            return cls(run_id, lineage, int(version))
        return None


class ServerSampler:
    def __init__(self, replicas: Replicas[TokenServer], run_id: str, locks: Path) -> None:
        self._replicas = replicas
        self._run_id = run_id
        self._locks = locks
        self._seen: dict[TokenServer, int] = {}
        # A server that has once matched to fp32's precision is held to that.
        self._exact: set[str] = set()
        self._turns = {server: asyncio.Lock() for server in replicas.servers}
        self._version, self._folder = UPDATING, Path()

    async def sample(self, prompt_ids: list[int], sampling: Sampling, seeds: Sequence[int]) -> list[Rollout]:
        async def sample_on(server: TokenServer) -> list[Rollout]:
            before = await self._proven_label(server, self._version)
            salt = digest(*before)
            requests = (server.generate(prompt_ids, sampling, seed, salt, before.version) for seed in seeds)
            rollouts = await all_of(*requests)
            generated = sum(len(rollout.token_ids) for rollout in rollouts)
            metrics.count_tokens(prompt=len(prompt_ids) * len(seeds), generated=generated)
            if (await self._proven_label(server, before.version)).lineage != before.lineage:
                raise ServerDownError(f"{server.url} held other weights while it sampled a group, which is discarded")
            return rollouts

        return await self._replicas.call(sample_on)

    async def follow(self, version: int, folder: Path) -> None:
        async def update(server: TokenServer) -> None:
            try:
                await self._proven_label(server, version)
            except ServerDownError as error:
                self._replicas.leave(server, error)

        if version > self._version:
            self._version, self._folder = version, folder
            await all_of(*map(update, self._replicas.live))

    def versions(self) -> dict[str, int]:
        return {server.url: self._seen[server] for server in self._replicas.live if server in self._seen}

    async def _proven_label(self, server: TokenServer, oldest: int) -> Label:
        """The server's label, once it holds version `oldest` or a later one."""
        if (label := await self._own_label(server)) and label.version >= oldest:
            return label
        # Whoever gets the lock first updates the server, and the others find that done.
        lock = AsyncFileLock(self._locks / f"{digest(server.url)}.lock", run_in_executor=False)
        async with self._turns[server], lock:
            if (label := await self._own_label(server)) and label.version >= oldest:
                return label
            version, folder = self._version, self._folder
            claim = Label(self._run_id, secrets.token_hex(4), UPDATING)
            await server.write_label(str(claim))
            lineage = (label if label and label.version != UPDATING else claim).lineage
            await self._load(server, folder, claim, lineage)
            label = Label(self._run_id, lineage, version)
            await server.write_label(str(label))
            self._seen[server] = version
            metrics.SERVER_VERSION.labels(server.url).set(version)
            return label

    async def _own_label(self, server: TokenServer) -> Label | None:
        label = Label.parse(await server.read_label())
        if label and label.run_id == self._run_id:
            self._seen[server] = label.version
            return label
        if not label or label.run_id.startswith(DOCTOR):
            return None
        raise RunFailedError(
            f"{server.url} holds the weights of the run {label.run_id}; restart it if that run is over"
        )

    async def _load(self, server: TokenServer, folder: Path, claim: Label, lineage: str) -> None:
        probe, problem = Probe.read(folder), None
        try:
            with metrics.UPDATE_SECONDS.time():
                await server.load_weights(folder)
            observed = await server.prompt_logprobs(probe.token_ids, salt=secrets.token_hex(8))
            conclusive = probe.check(observed, fp32=lineage in self._exact)
            if probe.matches_in_fp32(observed):
                self._exact.add(lineage)
            metrics.PROBES.labels("passed" if conclusive else "indistinct").inc()
        except (ProbeError, RejectedError, ServerFaultError) as error:
            problem = error
            # A server that is dying answers 500 too, and should be gone by the time that it is asked again.
            await asyncio.sleep(SETTLE_SECONDS)
        if await server.read_label() != str(claim):
            raise ServerDownError(f"{server.url} restarted, or was changed by another, during an update")
        if problem:
            metrics.PROBES.labels("failed").inc()
            raise RunFailedError(
                f"{server.url} did not take up version {probe.version}: {problem}. "
                "Start it with `streamrl serve policy`, which unties a tied output head, and let it read run.dir"
            )


async def release(server: TokenServer, run_id: str) -> None:
    """Let another run use the server."""
    with suppress(ServerDownError):
        if (label := Label.parse(await server.read_label())) and label.run_id == run_id:
            await server.write_label(UNCLAIMED)

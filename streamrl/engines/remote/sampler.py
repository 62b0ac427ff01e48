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
from streamrl.engines.remote.server import RejectedError, ServerDownError
from streamrl.engines.remote.token_server import TokenServer
from streamrl.errors import RunFailedError
from streamrl.messages import Rollout
from streamrl.probes import Probe, ProbeError
from streamrl.seeds import digest

UPDATING = "updating"


class Label(NamedTuple):
    run_id: str
    lineage: str
    """The same for as long as the server has held nothing but this run's proven weights."""
    version: int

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
        self._turns = {server: asyncio.Lock() for server in replicas.servers}
        self._version, self._folder = -1, Path()

    async def sample(self, prompt_ids: list[int], sampling: Sampling, seeds: Sequence[int]) -> list[Rollout]:
        async def sample_on(server: TokenServer) -> list[Rollout]:
            before = await self._proven_label(server, self._version)
            requests = (server.generate(prompt_ids, sampling, seed, str(before), before.version) for seed in seeds)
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

    async def _proven_label(self, server: TokenServer, oldest: int) -> Label:
        """The server's label, once it holds version `oldest` or a later one."""
        if (label := await self._own_label(server)) and label.version >= oldest:
            return label
        # Whoever gets the lock first updates the server, and the others find that done.
        async with (
            self._turns[server],
            AsyncFileLock(self._locks / f"{digest(server.url)}.lock", run_in_executor=False),
        ):
            if (label := await self._own_label(server)) and label.version >= oldest:
                return label
            version, folder = self._version, self._folder
            await server.write_label(UPDATING)
            await self._load(server, folder)
            label = Label(self._run_id, label.lineage if label else secrets.token_hex(4), version)
            await server.write_label(str(label))
            metrics.SERVER_VERSION.labels(server.url).set(version)
            return label

    async def _own_label(self, server: TokenServer) -> Label | None:
        label = Label.parse(await server.read_label())
        return label if label and label.run_id == self._run_id else None

    async def _load(self, server: TokenServer, folder: Path) -> None:
        probe = Probe.read(folder)
        try:
            with metrics.UPDATE_SECONDS.time():
                await server.load_weights(folder)
            observed = await server.prompt_logprobs(probe.token_ids, salt=secrets.token_hex(8))
            conclusive = probe.check(observed, fp32=await server.runs_in_fp32())
        except (ProbeError, RejectedError) as error:
            metrics.PROBES.labels("failed").inc()
            if await server.read_label() != UPDATING:
                raise ServerDownError(f"{server.url} restarted during an update") from None
            raise RunFailedError(
                f"{server.url} did not take up version {probe.version}: {error}. Start it with "
                "`streamrl serve policy`, which unties a tied output head, and let it read run.dir at the same path"
            ) from None
        metrics.PROBES.labels("passed" if conclusive else "indistinct").inc()

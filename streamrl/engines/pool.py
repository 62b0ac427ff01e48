"""Opening the engine that a role's config names."""

import asyncio
import gc
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from streamrl.config import AdvisorConfig, ModelConfig
from streamrl.engines.base import Advisor, Sampler
from streamrl.engines.remote.advisors import ApiAdvisor, ServerAdvisor
from streamrl.engines.remote.replicas import Replicas, S
from streamrl.engines.remote.sampler import ServerSampler
from streamrl.engines.remote.server import Server
from streamrl.engines.remote.sglang import SglangServer
from streamrl.engines.remote.token_server import TokenServer
from streamrl.engines.remote.vllm import VllmServer

if TYPE_CHECKING:
    from streamrl.engines.local.engine import LocalEngine


class Engines:
    """A process's engines. Judge and tutor share a local one when they name the same model."""

    def __init__(self) -> None:
        self._advisors: dict[tuple[str, str], Advisor] = {}
        self._opening = asyncio.Lock()
        self._connections = AsyncExitStack()

    async def sampler(self, config: ModelConfig, run_id: str, locks: Path) -> Sampler:
        if config.engine == "local":
            async with self._opening:
                return await _open_local(config)
        return ServerSampler(self._replicas(token_servers(config)), run_id, locks)

    async def advisor(self, config: ModelConfig) -> Advisor:
        # A policy shares with no other role, whose copy of the same model may be quantised.
        shared = config.engine == "local" and isinstance(config, AdvisorConfig)
        key = (config.model, config.device if shared else type(config).__name__)
        async with self._opening:
            if key not in self._advisors:
                self._advisors[key] = await self._open_advisor(config)
            return self._advisors[key]

    async def _open_advisor(self, config: ModelConfig) -> Advisor:
        if config.engine == "local":
            return await _open_local(config)
        if config.engine == "openai":
            fields = config.api_fields if isinstance(config, AdvisorConfig) else {}
            return ApiAdvisor(self._replicas([Server(url, config) for url in config.server_urls]), fields)
        return ServerAdvisor(self._replicas(token_servers(config)))

    def _replicas(self, servers: list[S]) -> Replicas[S]:
        replicas = Replicas(servers)
        self._connections.push_async_callback(replicas.aclose)
        return replicas

    async def aclose(self) -> None:
        await self._connections.aclose()


def free_memory() -> None:
    """A model that is done with must leave the GPU before the next one loads, perhaps in another process."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def token_servers(config: ModelConfig) -> list[TokenServer]:
    dialect = VllmServer if config.engine == "vllm" else SglangServer
    return [dialect(url, config) for url in config.server_urls]


async def _open_local(config: ModelConfig) -> "LocalEngine":
    # Only a process that runs a model pays for importing torch.
    from streamrl.engines.local.engine import LocalEngine

    return await LocalEngine.open(config)

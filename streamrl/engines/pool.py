"""Opening the engine that a role's config names."""

import asyncio
from typing import TYPE_CHECKING

from streamrl.config import AdvisorConfig, ModelConfig
from streamrl.engines.base import Advisor, Sampler

if TYPE_CHECKING:
    from streamrl.engines.local.engine import LocalEngine


class Engines:
    """A process's engines. Judge and tutor share one when they name the same model."""

    def __init__(self) -> None:
        self._advisors: dict[tuple[str, str], Advisor] = {}
        self._opening = asyncio.Lock()

    async def sampler(self, config: ModelConfig) -> Sampler:
        async with self._opening:
            return await _open_local(config)

    async def advisor(self, config: AdvisorConfig) -> Advisor:
        async with self._opening:
            key = (config.model, config.device)
            if key not in self._advisors:
                self._advisors[key] = await _open_local(config)
            return self._advisors[key]


async def _open_local(config: ModelConfig) -> "LocalEngine":
    # Only a process that runs a model pays for importing torch.
    from streamrl.engines.local.engine import LocalEngine

    return await LocalEngine.open(config)

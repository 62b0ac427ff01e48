"""The bus for a run in one process."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NoReturn

from streamrl.messages import Job, Role, Weights


@dataclass
class _Queue:
    waiting: asyncio.Queue[Job] = field(default_factory=asyncio.Queue)
    unacknowledged: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Delivery:
    job: Job
    queue: _Queue

    async def hold(self) -> NoReturn:
        while True:
            await asyncio.Event().wait()

    async def ack(self) -> None:
        self.queue.unacknowledged.discard(self.job.key)

    async def release(self, delay: float = 0) -> None:
        asyncio.get_running_loop().call_later(delay, self.queue.waiting.put_nowait, self.job)


class MemoryBus:
    def __init__(self) -> None:
        self._queues: defaultdict[Role, _Queue] = defaultdict(_Queue)
        self._listeners: set[asyncio.Queue[Weights]] = set()

    async def put(self, role: Role, job: Job) -> None:
        queue = self._queues[role]
        if job.key not in queue.unacknowledged:
            queue.unacknowledged.add(job.key)
            queue.waiting.put_nowait(job)

    async def take(self, role: Role) -> _Delivery:
        queue = self._queues[role]
        return _Delivery(await queue.waiting.get(), queue)

    async def announce(self, weights: Weights) -> None:
        for listener in self._listeners:
            listener.put_nowait(weights)

    async def announcements(self) -> AsyncIterator[Weights]:
        listener: asyncio.Queue[Weights] = asyncio.Queue()
        self._listeners.add(listener)
        try:
            while True:
                yield await listener.get()
        finally:
            self._listeners.remove(listener)

    async def aclose(self) -> None:
        self._queues.clear()

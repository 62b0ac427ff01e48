"""Routing over a role's servers. One that fails leaves, and rejoins once it is healthy."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog

from streamrl import metrics
from streamrl.engines.remote.server import Server, ServerDownError, ServerFaultError
from streamrl.errors import BadReplyError, FatalError

S = TypeVar("S", bound=Server)
T = TypeVar("T")

FAULT_LIMIT = 4
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 10.0

log = structlog.get_logger()


@dataclass
class _Pin(Generic[S]):
    server: S | None = None


class Replicas(Generic[S]):
    def __init__(self, servers: Sequence[S]) -> None:
        self.servers = servers
        self._pins: list[_Pin[S]] = []
        self._current: ContextVar[_Pin[S]] = ContextVar("pin")
        self._away: dict[S, asyncio.Task[None]] = {}
        self._absences: Counter[S] = Counter()
        self._rejoined = asyncio.Event()

    @property
    def live(self) -> list[S]:
        return [server for server in self.servers if server not in self._away]

    @contextmanager
    def pinned(self) -> Iterator[_Pin[S]]:
        """Calls made inside, by any task, go to one server for as long as it stays up. A pin is the unit of load."""
        if outer := self._current.get(None):
            yield outer
            return
        pin: _Pin[S] = _Pin()
        self._pins.append(pin)
        token = self._current.set(pin)
        try:
            yield pin
        finally:
            self._current.reset(token)
            self._pins = [other for other in self._pins if other is not pin]

    async def call(self, work: Callable[[S], Awaitable[T]]) -> T:
        """An outage is waited out, within the job's deadline. A request that servers keep failing on is given up."""
        faults = 0
        with self.pinned() as pin:
            while True:
                server = await self._place(pin)
                try:
                    result = await work(server)
                except ServerDownError as error:
                    self.leave(server, error)
                    faults += isinstance(error, ServerFaultError)
                    if faults == FAULT_LIMIT:
                        raise BadReplyError(str(error)) from None
                else:
                    self._absences[server] = 0
                    return result

    def leave(self, server: S, error: ServerDownError) -> None:
        if server not in self._away:
            log.warning("a server is out of the rotation for now", reason=str(error))
            metrics.SERVER_ABSENCES.labels(metrics.current_role.get(), server.url).inc()
            self._away[server] = asyncio.create_task(self._rejoin(server, error.retry_after))

    async def aclose(self) -> None:
        for task in self._away.values():
            task.cancel()
        for server in self.servers:
            await server.aclose()

    async def _place(self, pin: _Pin[S]) -> S:
        while not self.live:
            self._rejoined.clear()
            await self._rejoined.wait()
        if pin.server is None or pin.server in self._away:
            load = Counter(other.server for other in self._pins)
            pin.server = min(self.live, key=lambda server: load[server])
        return pin.server

    async def _rejoin(self, server: S, retry_after: float | None) -> None:
        while True:
            backoff = min(FIRST_PAUSE_SECONDS * 2 ** min(self._absences[server], 10), LONGEST_PAUSE_SECONDS)
            self._absences[server] += 1
            await asyncio.sleep(retry_after or backoff)
            # Any other answer shows that the server is back, and the next real request will deal with it.
            with suppress(ServerDownError):
                with suppress(FatalError, BadReplyError):
                    if server.health_path:
                        await server.request("GET", server.health_path)
                break
        del self._away[server]
        self._rejoined.set()

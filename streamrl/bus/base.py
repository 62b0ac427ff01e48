"""The bus's contract. Any message may be lost or repeated, since the store is the record."""

from collections.abc import AsyncIterator
from typing import NoReturn, Protocol

from streamrl.messages import Job, Role, Weights


class Delivery(Protocol):
    @property
    def job(self) -> Job: ...

    async def hold(self) -> NoReturn:
        """Keep the job from going to another worker, until cancelled."""

    async def ack(self) -> None: ...

    async def release(self, delay: float = 0) -> None:
        """Hand the job back, to be delivered again after `delay` seconds."""


class Bus(Protocol):
    async def put(self, role: Role, job: Job) -> None:
        """Queue a job. Nothing happens if that role's queue holds it already, waiting or in progress."""

    async def take(self, role: Role) -> Delivery:
        """Wait for a job. Each goes to one worker, oldest first."""

    async def announce(self, weights: Weights) -> None: ...

    def announcements(self) -> AsyncIterator[Weights]:
        """Every listener hears each one, from when it starts to listen."""

    async def aclose(self) -> None: ...

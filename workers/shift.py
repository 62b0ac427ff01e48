"""A process's dealings with its supervisor: readiness, the watchdog, and finishing its work when told to stop."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress


class Shift:
    def __init__(self) -> None:
        self.over = False
        self.drain_seconds = 0.0
        self.engine_versions: Callable[[], dict[str, int]] = dict
        self._in_hand = 0

    def begin(self) -> bool:
        """Whether a job or step may start. If so, `end` must follow."""
        self._in_hand += not self.over
        return not self.over

    def end(self) -> None:
        self._in_hand -= 1

    async def drain(self) -> None:
        self.over = True
        notify("STOPPING=1")
        with suppress(TimeoutError):
            async with asyncio.timeout(self.drain_seconds):
                while self._in_hand:
                    await asyncio.sleep(0.05)


def notify(message: str) -> None:
    """systemd's notification protocol."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(message.encode(), socket.MSG_DONTWAIT, address.replace("@", "\0", address.startswith("@")))

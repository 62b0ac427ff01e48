"""How long a run has stood still."""

import time

from streamrl.store.reports import Progress


class Stillness:
    def __init__(self) -> None:
        self._seen: object = None
        self._since = time.monotonic()

    def seconds(self, progress: Progress) -> float:
        """Exactly 0 if a job has moved or a step ended since the last call."""
        if (now := (progress.step, progress.waiting)) != self._seen:
            self._seen, self._since = now, time.monotonic()
            return 0
        return time.monotonic() - self._since

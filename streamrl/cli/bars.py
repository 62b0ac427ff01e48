"""Progress outside a run. It goes to standard error, so that a result can be piped."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

QUIET_SECONDS = 5


class Bar:
    def __init__(self, display: Progress, title: str) -> None:
        self._display, self._title = display, title
        self._task = display.add_task(title, total=None)

    def __call__(self, done: int, total: int, note: str = "") -> None:
        self._display.update(self._task, completed=done, total=total, description=f"{self._title} {note}")
        slow = (self._display.tasks[0].elapsed or 0) > QUIET_SECONDS
        if self._display.disable and slow and 10 * done % total < 10:
            print(f"{self._title} {done}/{total} {note}".rstrip(), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Bar]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    errors, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as display:
        yield Bar(display, title)

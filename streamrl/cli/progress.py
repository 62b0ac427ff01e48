"""The progress bar. It reads the store, so it is the same wherever the workers run."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from rich.progress import BarColumn, Progress, TextColumn

from streamrl.cli.terminal import console, duration, number, one_line, say
from streamrl.concurrency import first_of
from streamrl.store import reports, training
from streamrl.store.database import Transaction
from streamrl.workers.run import Run

REFRESH_SECONDS = 1.0
QUIET_SECONDS = 30


async def showing(run: Run, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    columns = TextColumn("{task.fields[position]}"), BarColumn(None), TextColumn("{task.description}")
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, auto_refresh=False
    ) as bar:
        display = _Display(run, bar, await run.store.read(training.version))
        await first_of(work(), display.keep_fresh())
        await display.refresh()


class _Display:
    def __init__(self, run: Run, bar: Progress, step: int) -> None:
        self._store = run.store
        self._bar = bar
        self._task = bar.add_task("", total=run.plan.steps, completed=step, position="")
        self._step = step
        self._next_line = time.monotonic()
        self._shown: set[tuple[str, int]] = set()

    async def keep_fresh(self) -> NoReturn:
        while True:
            await self.refresh()
            await asyncio.sleep(REFRESH_SECONDS)

    async def refresh(self) -> None:
        progress, steps, revisions = await self._store.read(self._news)
        for row in revisions:
            if (row["prompt_id"], row["revision"]) not in self._shown:
                change = row["edit"] + (f' "{row["constraint_text"]}"' if row["constraint_text"] else "")
                say(f"  {row['prompt_id']}, from step {row['step']}: {one_line(change)}", "cyan")
        self._shown = {(row["prompt_id"], row["revision"]) for row in revisions}
        self._step = progress.step
        if not console.is_terminal:
            self._log(progress, steps)
        self._bar.update(
            self._task,
            completed=progress.step,
            total=progress.planned_steps,
            position=_position(progress.step, progress),
            description=_figures(progress, progress.last_step) if progress.last_step else _waiting(progress),
            refresh=True,
        )

    def _log(self, progress: reports.Progress, steps: list[reports.Row]) -> None:
        """A line for each step. The start is slow, so until the first step there is one for what it waits on."""
        for row in steps:
            say(f"{_position(row['step'], progress)}  {_figures(progress, row)}")
        if not progress.step and time.monotonic() >= self._next_line:
            say(f"{_position(0, progress)}  {_waiting(progress)}")
            self._next_line = time.monotonic() + QUIET_SECONDS

    def _news(self, tx: Transaction) -> tuple[reports.Progress, list[reports.Row], list[reports.Row]]:
        return reports.progress(tx), reports.steps_after(tx, self._step), reports.revisions_after(tx, self._step)


def _position(step: int, progress: reports.Progress) -> str:
    return f"step {step}" + (f"/{progress.planned_steps}" if progress.planned_steps else "")


def _waiting(progress: reports.Progress) -> str:
    queues = [f"{stage} {count}" for stage, count in progress.waiting.items() if count]
    return f"groups waiting: {', '.join(queues)}" if queues else "loading the models"


def _figures(progress: reports.Progress, step: reports.Row) -> str:
    rate = (progress.last_round or {}).get("modification_rate")
    return (
        f"reward {number(step.get('reward_mean'))}  variance {number(step.get('reward_variance'), '.0f')}  "
        f"modified {number(rate, '.0%')}  left {duration(progress.seconds_left)}"
    )

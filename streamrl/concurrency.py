"""Running coroutines side by side. Unlike a bare TaskGroup, these raise the first error itself."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from streamrl.errors import TryAgainError

T = TypeVar("T")

# Called with how many are done, and how many there are.
OnProgress = Callable[[int, int], None]


async def all_of(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [task.result() for task in tasks]


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """The outcome of the first to end. The others are cancelled, and have cleaned up by then."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def for_each(
    items: Sequence[T], work: Callable[[T], Awaitable[None]], at_once: int, seconds: float, on_progress: OnProgress
) -> None:
    """Model calls outside a run. They queue inside an engine, so `seconds` bounds the wait for any one to finish."""
    waiting, done = iter(items), 0

    async def work_through() -> None:
        nonlocal done
        for item in waiting:
            await work(item)
            done += 1
            on_progress(done, len(items))
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    try:
        async with asyncio.timeout(seconds) as deadline:
            await all_of(*(work_through() for _ in range(min(at_once, len(items)))))
    except TimeoutError:
        raise TryAgainError(
            f"a model gave no reply within run.job_seconds = {seconds:g}; look at its server, and run this again"
        ) from None

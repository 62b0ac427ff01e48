"""The folder of a fit. What a stage has finished stays there, so that the same command resumes."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from filelock import FileLock, Timeout

from streamrl.concurrency import all_of
from streamrl.errors import BadReplyError, ContextOverflowError, FatalError, TryAgainError

T = TypeVar("T")


class Reply(msgspec.Struct, Generic[T], frozen=True, omit_defaults=True):
    """What a model gave for one row; or nothing, and why."""

    id: str
    value: T | None = None
    failure: str | None = None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / "fit.lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not any(folder.glob("fit.*")):
            raise FatalError(f"{folder} holds other files; choose a new or empty folder")
        lock.acquire()
    except Timeout:
        raise FatalError(f"{folder} is in use by another streamrl command") from None
    except OSError as error:
        raise FatalError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def hold_to(folder: Path, settings: Mapping[str, Any], *, begun: bool = True) -> None:
    """Record the settings that shape a stage. Once it has `begun` to keep results, they cannot change."""
    record, draft = folder / "fit.json", folder / "fit.new"
    before = msgspec.json.decode(record.read_bytes()) if record.exists() else {}
    for key, value in settings.items():
        if begun and before.get(key, value) != value:
            raise FatalError(
                f"cannot resume {folder}: {key} was {before[key]} and is now {value}; "
                "change it back, or choose a new folder"
            )
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(before | dict(settings))))
    draft.replace(record)


def replies_in(file: Path) -> int:
    return file.read_bytes().count(b"\n") if file.exists() else 0


async def kept_replies(
    file: Path,
    kind: type[T],
    calls: Mapping[str, Callable[[], Awaitable[T]]],
    at_once: int,
    seconds: float,
    on_reply: Callable[[int], None],
) -> list[Reply[T]]:
    """Each call's outcome, in order. It is appended to `file` as it arrives, and never asked for again."""
    decoder = msgspec.json.Decoder(Reply[kind])  # type: ignore[valid-type]
    with file.open("a+b") as kept:
        kept.seek(0)
        # A crash may have cut the last line short.
        whole = [line for line in kept if line.endswith(b"\n")]
        kept.truncate(sum(map(len, whole)))
        try:
            replies = {reply.id: reply for reply in map(decoder.decode, whole)}
        except msgspec.DecodeError as error:
            raise FatalError(f"{file} is damaged ({error}); delete it to ask again") from None
        waiting = iter([key for key in calls if key not in replies])

        async def work() -> None:
            for key in waiting:
                try:
                    async with asyncio.timeout(seconds):
                        replies[key] = Reply(key, await calls[key]())
                except (BadReplyError, ContextOverflowError) as error:
                    replies[key] = Reply(key, failure=str(error))
                except TimeoutError:
                    raise TryAgainError("a model gave no reply within run.job_seconds; check its server") from None
                kept.write(msgspec.json.encode(replies[key]) + b"\n")
                kept.flush()
                on_reply(len(replies))

        await all_of(*(work() for _ in range(at_once)))
    return [replies[key] for key in calls]

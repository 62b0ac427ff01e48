"""The folder of a fit. What a stage has finished stays there, so that the same command resumes."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from streamrl.concurrency import OnProgress, for_each
from streamrl.errors import BadReplyError, ContextOverflowError, FatalError
from streamrl.run_folder import alone_in, write_whole

T = TypeVar("T")


class Reply(msgspec.Struct, Generic[T], frozen=True, omit_defaults=True):
    """What a model gave for one row; or nothing, and why."""

    id: str
    value: T | None = None
    failure: str | None = None


def claimed(folder: Path) -> AbstractContextManager[None]:
    if any(folder.glob("*")) and not any(folder.glob("fit.*")):
        raise FatalError(f"{folder} holds other files; choose a new or empty folder")
    return alone_in(folder, folder / "fit.lock")


def hold_to(folder: Path, settings: Mapping[str, Any], *, begun: bool = True) -> None:
    """Record the settings that shape a stage. Once it has `begun` to keep results, they cannot change."""
    record = folder / "fit.json"
    before = msgspec.json.decode(record.read_bytes()) if record.exists() else {}
    for key, value in settings.items():
        if begun and before.get(key, value) != value:
            raise FatalError(
                f"cannot resume {folder}: {key} was {before[key]} and is now {value}; "
                "change it back, or choose a new folder"
            )
    write_whole(record, msgspec.json.format(msgspec.json.encode(before | dict(settings))))


def replies_in(file: Path) -> int:
    return file.read_bytes().count(b"\n") if file.exists() else 0


async def kept_replies(
    file: Path,
    kind: type[T],
    calls: Mapping[str, Callable[[], Awaitable[T]]],
    at_once: int,
    seconds: float,
    on_progress: OnProgress,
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

        async def work(key: str) -> None:
            try:
                replies[key] = Reply(key, await calls[key]())
            except (BadReplyError, ContextOverflowError) as error:
                replies[key] = Reply(key, failure=str(error))
            kept.write(msgspec.json.encode(replies[key]) + b"\n")
            kept.flush()

        await for_each([key for key in calls if key not in replies], work, at_once, seconds, on_progress)
    return [replies[key] for key in calls]

"""The folder of a fit. What a stage has finished stays there, so that the same command resumes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from streamrl.errors import FatalError
from streamrl.run_folder import alone_in, write_whole


def claimed(folder: Path) -> AbstractContextManager[None]:
    if any(folder.glob("*")) and not any(folder.glob("fit.*")):
        raise FatalError(f"{folder} holds other files; choose a new or empty folder")
    return alone_in(folder, folder / "fit.lock")


def hold_to(folder: Path, settings: Mapping[str, Any], *, begun: bool) -> None:
    """Record the settings that shape a stage. Once it has `begun` to keep results, they cannot change."""
    record = folder / "fit.json"
    before = msgspec.json.decode(record.read_bytes()) if record.exists() else {}
    for key, value in settings.items():
        if begun and before.get(key, value) != value:
            raise FatalError(
                f"cannot resume {folder}: {key} was {before[key]} and is now {value}; "
                "change it back, or delete the folders in it to train afresh"
            )
    write_whole(record, msgspec.json.format(msgspec.json.encode(before | dict(settings))))

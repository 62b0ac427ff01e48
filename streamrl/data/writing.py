"""Writing rows as JSONL."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from streamrl.data.rows import Row
from streamrl.errors import FatalError


def json_line(row: Row) -> bytes:
    line = msgspec.json.encode(row)
    # Valid in JSON as they are, but many readers take them for the end of a line.
    for separator in "\x85\u2028\u2029":
        line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return line + b"\n"


def require_jsonl(path: Path) -> None:
    if path.suffix.lower() != ".jsonl":
        raise FatalError(f"{path} would hold one JSON object a line; give it a name that ends in .jsonl")


def write_rows(path: Path, rows: Iterable[Row]) -> int:
    """The file appears whole or not at all. Returns the number of rows."""
    require_jsonl(path)
    count = 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            with (draft := Path(folder, path.name)).open("wb") as file:
                for row in rows:
                    file.write(json_line(row))
                    count += 1
            draft.replace(path)
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from None
    return count

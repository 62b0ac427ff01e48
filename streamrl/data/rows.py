"""Raw rows, numbered, from a file, a folder or the hub. Nothing here knows what a row means."""

import csv
import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from streamrl.data import tables
from streamrl.errors import FatalError, first_line
from streamrl.seeds import digest

MAX_ROW_CHARS = 10_000_000

Row = dict[str, Any]
# Each row, or why it cannot be read.
Scan = Iterator[tuple[int, Row | str]]

# Bytes that did not decode, and the NULs of UTF-16 or of a binary file.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# Excel may put a line such as `sep=;` above it.
_HEADER = re.compile(r"(?!sep=.$)\s*\S")
_BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")


class _UnreadableError(Exception):
    """A line number and a reason. The rest of the file cannot be trusted."""


def read_rows(source: str) -> Iterator[tuple[int, Row]]:
    """Each row with the line that it starts on, or its number in a table. An unreadable one is an error."""
    for number, row in scan_rows(source):
        if isinstance(row, str):
            raise FatalError(f"{place(source, number)}: {row}")
        yield number, row


def scan_rows(source: str) -> Scan:
    """Goes on past an unreadable row wherever the format allows it."""
    if tables.is_table(source):
        yield from enumerate(tables.read_table(source), start=1)
        return
    name = source.lower()
    scan = _SCANNERS.get(Path(name.removesuffix(".gz")).suffix, _json_lines)
    opener: Callable[..., TextIO] = gzip.open if name.endswith(".gz") else open
    try:
        with opener(source, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from scan(file)
    except _UnreadableError as error:
        raise FatalError(f"{place(source, error.args[0])}: {error.args[1]}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise _cannot_read(source, error) from None


def by_name(fields: Row) -> Row:
    """Names in any case, and with stray spaces, are the same names."""
    return {name.strip().lower(): value for name, value in fields.items()}


def unit(source: str) -> str:
    return "row" if tables.is_table(source) else "line"


def place(source: str, number: int) -> str:
    return f"{source}, {unit(source)} {number}"


def file_digest(source: str) -> str:
    """Changes when the data does. For a data set on the hub, it is the commit that is read."""
    if not tables.is_data_set(source):
        try:
            with Path(source).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise _cannot_read(source, error) from None
    data = tables.DataSet.named(source)
    if not (folder := Path(data.name)).is_dir():
        return f"{data.name}:{data.part}@{data.commit()}"
    files = sorted(file for file in folder.rglob("*") if file.is_file() and "/." not in f"/{file.relative_to(folder)}")
    return digest(data.part, *(f"{file.relative_to(folder)} {file_digest(str(file))}" for file in files))


def _cannot_read(source: str, error: Exception) -> FatalError:
    return FatalError(f"cannot read the data file {source}: {getattr(error, 'strerror', None) or first_line(error)}")


def _decoded(text: str, line: int) -> str:
    if ("\0" in text or not text.isascii()) and (found := _NOT_TEXT.search(text)):
        line += text.count("\n", 0, found.start())
        problem = "a NUL, as UTF-16 and binary files have" if found[0] == "\0" else "text that is not UTF-8"
        raise _UnreadableError(line, f"there is {problem}; save the file as UTF-8 JSONL, JSON, CSV or plain text")
    return text


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARS:
            raise _UnreadableError(number, f"a row may have {MAX_ROW_CHARS:,} characters at most")
        yield _decoded(line, number)


def _plain_text(file: TextIO) -> Scan:
    return ((number, {"prompt": text}) for number, line in enumerate(_lines(file), start=1) if (text := line.strip()))


def _json_lines(file: TextIO) -> Scan:
    for number, line in enumerate(_lines(file), start=1):
        # Files that were joined end to end have a byte-order mark at each seam.
        if (line := line.removeprefix("\ufeff")).strip():
            try:
                row = _as_row(json.loads(line))
            except (ValueError, RecursionError) as error:
                row = f"{_json_problem(error)}; write one JSON object a line, or name the file after its format"
            yield number, row


def _json_document(file: TextIO) -> Scan:
    """An array of objects, or objects one after another. Only a window of the file is in memory."""
    decoder, text, at, line, depth = json.JSONDecoder(), "", 0, 1, 0
    while True:
        if len(text) - at <= MAX_ROW_CHARS and (more := file.read(2 * MAX_ROW_CHARS)):
            text, at = _decoded(text[at:] + more, line), 0
        gap = _BETWEEN_ROWS.match(text, at)[0]  # type: ignore[index]
        at, line, depth = at + len(gap), line + gap.count("\n"), depth + gap.count("[") - gap.count("]")
        if depth not in ((0,) if at == len(text) else (0, 1)):
            raise _UnreadableError(line, "the file must be one whole array of objects; was it cut short?")
        if at == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            limit = f"; a row may have {MAX_ROW_CHARS:,} characters at most" * (len(text) - at > MAX_ROW_CHARS)
            line += text.count("\n", at, getattr(error, "pos", at))
            raise _UnreadableError(line, _json_problem(error) + limit) from None
        yield line, _as_row(value)
        at, line = end, line + text.count("\n", at, end)


def _as_row(value: object) -> Row | str:
    return value if isinstance(value, dict) else "a row must be a JSON object; an array of rows needs a .json file"


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return f"not valid JSON: {first_line(error)}"


def _delimited(file: TextIO) -> Scan:
    """The first row names the columns, and shows the delimiter. Every cell stays text, and is trimmed."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = _lines(file)
    skipped, first = next(((index, line) for index, line in enumerate(lines) if _HEADER.match(line)), (0, ""))
    reader = csv.reader(
        chain([first], lines), delimiter=max(",;\t", key=first.count), skipinitialspace=True, strict=True
    )
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if header:
                    yield line, _cells_by_name(header, cells)
                else:
                    header = [cell.strip() for cell in cells]
                    if twice := next((name for name in header if name and header.count(name) > 1), None):
                        raise _UnreadableError(line, f"two columns are named {twice}; the first row must be the header")
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise _UnreadableError(line, f"{error}; close each quoted cell, and double the quotes inside it") from None


def _cells_by_name(header: list[str], cells: list[str]) -> Row | str:
    if len(cells) < len(header) or any(cells[len(header) :]):
        return (
            f"the row has {len(cells)} cells and the header {len(header)}; "
            "start the file with its header, and quote a cell that holds a delimiter or a line break"
        )
    return {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}


_SCANNERS = {".json": _json_document, ".csv": _delimited, ".tsv": _delimited, ".txt": _plain_text}

"""Reading prompts from JSONL files."""

import hashlib
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import structlog

from streamrl.errors import FatalError
from streamrl.prompts import Conversation, Prompt, Turn
from streamrl.rubrics import Rubric, validate_rubric
from streamrl.seeds import digest

MAX_LINE_CHARS = 10_000_000
MAX_ID_CHARS = 200

log = structlog.get_logger()


class Row(msgspec.Struct):
    prompt: str | Conversation
    id: str | int | None = None
    rubric: Rubric | None = None


def file_digest(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise FatalError(f"cannot read the data file {path}: {error.strerror}") from None


def read_prompts(path: str) -> dict[int, Prompt]:
    """A file's prompts by line number. A bad row is an error; a repeated one is reported and left out."""
    prompts: dict[int, Prompt] = {}
    line_of: dict[str, int] = {}
    for number, line in _lines(path):
        try:
            prompt = _parse(line)
        except ValueError as error:
            raise FatalError(f"{path}, line {number}: {error}") from None
        first = line_of.setdefault(prompt.id, number)
        if first == number:
            prompts[number] = prompt
        elif prompts[first] == prompt:
            log.warning("skipped a repeated row", file=path, line=number, first_line=first)
        else:
            raise FatalError(f"{path}, line {number}: the id {prompt.id} is also line {first}'s; give each its own id")
    return prompts


def select_prompts(path: str, fits: Callable[[Conversation], bool], limit: int | None, seed: int) -> list[Prompt]:
    """The prompts that fit, or a seeded sample of `limit` of them, in the file's order."""
    prompts = read_prompts(path)
    lines = list(prompts)
    if limit:
        random.Random(seed).shuffle(lines)
    chosen: list[int] = []
    for line in lines:
        if len(chosen) == limit:
            break
        if fits(prompts[line].messages):
            chosen.append(line)
        else:
            log.warning("skipped a prompt that is over the token limit", file=path, line=line)
    if not chosen:
        raise FatalError(f"{path} has no prompts" + (" within data.max_prompt_tokens" if prompts else ""))
    return [prompts[line] for line in sorted(chosen)]


def _lines(path: str) -> Iterator[tuple[int, str]]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), start=1):
                if len(line) > MAX_LINE_CHARS:
                    raise FatalError(f"{path}, line {number}: a row may have {MAX_LINE_CHARS:,} characters at most")
                if line.strip():
                    yield number, line
    except OSError as error:
        raise FatalError(f"cannot read the data file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FatalError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _parse(line: str) -> Prompt:
    try:
        row = msgspec.convert(json.loads(line), Row, strict=False)
        msgspec.json.encode(row)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at column {error.colno}; the file must hold one JSON object a line") from None
    except UnicodeEncodeError:
        raise ValueError("the text has a lone surrogate, which is half of a character") from None
    messages = (Turn("user", row.prompt),) if isinstance(row.prompt, str) else row.prompt
    if not messages or messages[-1].role != "user" or not messages[-1].content.strip():
        raise ValueError("a prompt must end with a user turn that is not empty")
    if row.rubric is not None:
        validate_rubric(row.rubric)
    prompt_id = digest(msgspec.json.encode(messages).decode()) if row.id in (None, "") else str(row.id)
    if len(prompt_id) > MAX_ID_CHARS or not prompt_id.isprintable():
        raise ValueError(f"an id must be printable, and {MAX_ID_CHARS} characters at most")
    return Prompt(prompt_id, messages, row.rubric)

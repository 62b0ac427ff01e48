"""From a row, in any of the forms that people have, to a prompt."""

import json
import re
from typing import Any
from unicodedata import normalize

import msgspec

from streamrl.data.rows import Row, by_name
from streamrl.prompts import Conversation, Prompt, Turn
from streamrl.rewards.rubrics import Rubric, validate_rubric
from streamrl.seeds import digest

MAX_ID_CHARS = 200
PLAIN_WEIGHT = 100
# These hold the reply too, which is not part of the prompt.
DIALOGUE_FIELDS = ("messages", "conversation", "conversations")
PROMPT_FIELDS = ("prompt", *DIALOGUE_FIELDS, "instruction")
ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}

# An item may span lines and hold numbers of its own, so only this tag shows where it ends.
_IMPORTANCE = re.compile(r"\(importance: *(\d+(?:\.\d+)?)/100\)")
_ITEM_NUMBER = re.compile(r"^\d+\)\s*")


class _Fields(msgspec.Struct):
    messages: Conversation
    id: str | int | None
    rubric: Rubric | None


def to_prompt(raw: Row) -> Prompt:
    """Raises ValueError, with the cause."""
    # Tables pad the fields that a row lacks with null, NaN or an empty cell.
    row = by_name({name: value for name, value in raw.items() if value not in (None, "") and value == value})
    field = next((name for name in PROMPT_FIELDS if name in row), None)
    if field is None:
        found = ", ".join(map(repr, raw))[:200]
        raise ValueError(f"one of {', '.join(PROMPT_FIELDS)} must be there and not empty; the fields are {found}")
    try:
        given = {"messages": _turns(row, field), "id": row.get("id"), "rubric": _criteria(row)}
        fields = msgspec.convert(given, _Fields, strict=False)
        msgspec.json.encode(fields)
    except UnicodeEncodeError:
        raise ValueError("the text has a lone surrogate, which is half of a character") from None
    messages = fields.messages
    if not messages or messages[-1].role != "user" or not messages[-1].content.strip():
        raise ValueError("a prompt must end with a user turn that is not empty")
    if fields.rubric is not None:
        validate_rubric(fields.rubric)
    prompt_id = ("" if fields.id is None else str(fields.id).strip()) or default_id(messages)
    if len(prompt_id) > MAX_ID_CHARS or not prompt_id.isprintable():
        raise ValueError(f"an id must be printable, and {MAX_ID_CHARS} characters at most")
    return Prompt(prompt_id, messages, fields.rubric)


def tidy(messages: Conversation) -> Conversation:
    """Without what editors change: line endings, outer white space and Unicode form."""
    return tuple([Turn(turn.role, normalize("NFC", turn.content.replace("\r\n", "\n").strip())) for turn in messages])


def default_id(messages: Conversation) -> str:
    return digest(msgspec.json.encode(tidy(messages)).decode())


def to_row(prompt: Prompt) -> Row:
    """Our own form. The prompt is always a list, since a column of a table has one type."""
    return {"id": prompt.id, "prompt": prompt.messages} | ({"rubric": prompt.rubric} if prompt.rubric else {})


def _turns(row: Row, field: str) -> list[Turn]:
    if field == "instruction":
        turns = _alpaca_turns(row)
    elif field == "prompt" and not isinstance(row[field], list):
        turns = [Turn("user", _text(row[field], field))]
    else:
        turns = [_turn(message) for message in _list(row, field)]
    while field in DIALOGUE_FIELDS and turns and turns[-1].role == "assistant":
        turns.pop()
    if "system" in row and not (turns and turns[0].role == "system"):
        turns.insert(0, Turn("system", _text(row["system"], "system")))
    return turns


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise ValueError("each message must be an object with a role and content")
    name = str(message.get("role") or message.get("from")).strip().lower()
    role: Any = ROLES.get(name, name)
    if role not in ("system", "user", "assistant"):
        raise ValueError(f"a message's role must be system, user or assistant, not {name[:40]!r}")
    content = message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "\n".join(_text(part.get("text"), "a part's text") for part in content)
    return Turn(role, _text(content, "a message's content"))


def _alpaca_turns(row: Row) -> list[Turn]:
    turns = []
    for asked, answered in msgspec.convert(_list(row, "history"), list[tuple[str, str]]):
        turns += [Turn("user", asked), Turn("assistant", answered)]
    # Dolly calls the input `context`, and Self-Instruct keeps it in `instances`.
    instances = msgspec.convert(_list(row, "instances"), list[Row]) or [{}]
    extra = _text(row.get("input") or row.get("context") or instances[0].get("input") or "", "input")
    request = _text(row["instruction"], "instruction")
    return [*turns, Turn("user", f"{request}\n{extra}" if extra.strip() else request)]


def _criteria(row: Row) -> list[Any] | None:
    if "rubric" in row:
        return [_criterion(each) if isinstance(each, str) else each for each in _list(row, "rubric")]
    suffix = "_general" if "requirements_general" in row else ""
    field = f"requirements{suffix}"
    if field not in row:
        return None
    if isinstance(row[field], str) and not row[field].lstrip().startswith("["):
        return _checklist(row[field])
    texts, weights = _list(row, field), _list(row, f"weights{suffix}")
    if weights and len(weights) != len(texts):
        raise ValueError(f"there are {len(texts)} {field} and {len(weights)} weights{suffix}")
    return list(map(_criterion, texts, weights or [PLAIN_WEIGHT] * len(texts))) or None


def _checklist(text: str) -> list[Row]:
    *parts, rest = _IMPORTANCE.split(text)
    if rest.strip():
        raise ValueError("requirements must be a list, or items that each end as in (importance: 80/100)")
    return list(map(_criterion, (_ITEM_NUMBER.sub("", item.strip()) for item in parts[::2]), parts[1::2]))


def _criterion(text: Any, weight: Any = PLAIN_WEIGHT) -> Row:
    return {"criterion": text, "weight": weight}


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {type(value).__name__}")
    return value


def _list(row: Row, field: str) -> list[Any]:
    """A cell of a table holds a list as JSON."""
    value = row.get(field, [])
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{field} must be a list, or a list written as JSON, with double quotes") from None
    if not isinstance(value, list):
        raise ValueError(f"{field} must be a list, not {type(value).__name__}")
    return value

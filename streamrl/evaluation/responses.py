"""A file of responses, in the forms that the benchmarks' own tools write, joined to the items."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import msgspec
import structlog

from streamrl.errors import FatalError
from streamrl.evaluation.benchmark import Answer, Item, decoded, typed_rows
from streamrl.evaluation.runner import Attempt
from streamrl.prompts import Conversation
from streamrl.thinking import CLOSE, strip_thinking

UNSET = msgspec.UNSET

log = structlog.get_logger()


class Row(msgspec.Struct):
    id: str | int | None = None
    key: str | int | None = None
    question_id: str | int | None = None
    prompt: Any = None
    prompt_new: str | None = None
    conversation_history: Conversation | None = None
    response: Any = UNSET
    output: Any = UNSET
    generation: Any = UNSET
    choices: Any = UNSET
    truncated: bool = False

    def __post_init__(self) -> None:
        self.answers()
        self.messages()

    def messages(self) -> str | Conversation | None:
        prompt = self.prompt or self.prompt_new or self.conversation_history
        return msgspec.convert(prompt, str | Conversation | None)

    def answers(self) -> list[Answer | None]:
        """One for each repeat. Null is a response that could not be had."""
        given = [each for each in (self.response, self.output, self.generation, self.choices) if each is not UNSET]
        if not given:
            raise ValueError("the row has no field named response, output, generation or choices")
        value = next((each for each in given if each is not None), None)
        if self.conversation_history and _is_chat(decoded(value)):
            value = decoded(value)
        return [self._answer(each) for each in (value if isinstance(value, list) else [value])]

    def _answer(self, value: Any) -> Answer | None:
        for wrapper in ("message", "content"):
            value = value.get(wrapper, value) if isinstance(value, dict) else value
        if value is None:
            return None
        if not isinstance(value, str):
            raise ValueError("a response must be text, or a list with a text for each repeat")
        return Answer(strip_thinking(value.encode(errors="replace").decode(), opened=CLOSE in value), self.truncated)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) and "role" in each for each in value)


def read_responses(source: str, items: Sequence[Item], chosen: Sequence[Item]) -> list[Attempt]:
    """A row is matched by its prompt, or else its id, or else its position among all `items`."""
    rows = list(typed_rows(source, Row, "*.jsonl"))
    by_prompt, by_id = defaultdict(list), {item.id: item for item in items}
    for each in items:
        by_prompt[_text(each.messages)].append(each)
    found: dict[str, list[Answer | None]] = defaultdict(list)
    strays = 0
    for position, row in enumerate(rows):
        prompt = _text(row.messages() or "")
        named = next((str(name) for name in (row.id, row.key, row.question_id) if name not in (None, "")), "")
        candidates = by_prompt.get(prompt, [])
        # A spreadsheet may write 7 as 7.0.
        item = by_id.get(named) or by_id.get(named.removesuffix(".0"))
        if item and (item in candidates if candidates else not prompt or _alike(prompt, item)):
            candidates = [item]
        elif not candidates and len(rows) == len(items) and (_alike(prompt, items[position]) if prompt else not named):
            candidates = [items[position]]
        if candidates:
            # Items that share a prompt take its rows in turn.
            found[min(candidates, key=lambda item: len(found[item.id])).id] += row.answers()
        strays += not candidates

    counts = {item.id: len(found[item.id]) for item in chosen}
    fewest, most = min(counts, key=counts.__getitem__), max(counts.values())
    if not counts[fewest]:
        raise FatalError(
            f"{source} has no response to {[*counts.values()].count(0)} of the {len(chosen)} prompts, such as "
            f"{fewest}; give each row the benchmark's own prompt, or its id and no prompt"
        )
    if counts[fewest] < most:
        raise FatalError(f"{source} has {most} responses to some prompts and {counts[fewest]} to {fewest}; even them")
    if strays:
        log.warning("left out responses that match no prompt", file=source, rows=strays)
    return [
        Attempt(item, repeat, answer, failure=None if answer else "the response is null")
        for item in chosen
        for repeat, answer in enumerate(found[item.id])
    ]


def _text(prompt: str | Conversation) -> str:
    """White space is left out, since editors and spreadsheets change it."""
    return "".join((prompt if isinstance(prompt, str) else "".join(turn.content for turn in prompt)).split())


def _alike(prompt: str, item: Item) -> bool:
    """A prompt may be saved inside its chat template, or be corrected after responses to it are published."""
    own = _text(item.messages)
    return own in prompt or SequenceMatcher(None, prompt[:300], own[:300], autojunk=False).ratio() > 0.8

"""MultiChallenge (Sirdeshmukh et al., 2025): one question about the last answer of a long conversation."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec

from streamrl.checks.text import parse_json
from streamrl.engines.base import JsonSchema, ask
from streamrl.errors import BadReplyError
from streamrl.evaluation.benchmark import Answer, Benchmark, Item, Marker, Marks, Tally, tally, typed_rows
from streamrl.prompts import Conversation
from streamrl.rewards.writing import object_schema


class Row(msgspec.Struct):
    question_id: str | int
    axis: str
    conversation: list[Any] | dict[str, list[str]]
    target_question: str
    pass_criteria: Literal["YES", "NO"] = "YES"

    def __post_init__(self) -> None:
        if not self.messages():
            raise ValueError("the conversation is empty")

    def messages(self) -> Conversation:
        turns = self.conversation
        if isinstance(turns, dict):
            # The hub's copy has a list of roles and a list of contents.
            turns = [dict(zip(turns, values, strict=True)) for values in zip(*turns.values(), strict=True)]
        return msgspec.convert(turns, Conversation)


class Challenge(Item, frozen=True):
    question: str
    passing: str


def load(source: str) -> Iterator[Challenge]:
    for row in typed_rows(source, Row, "benchmark_questions.jsonl"):
        yield Challenge(
            id=str(row.question_id),
            messages=row.messages(),
            subset=row.axis.lower(),
            question=row.target_question,
            passing=row.pass_criteria,
        )


async def mark(item: Challenge, answer: Answer, judge: Marker) -> Marks:
    if not answer.text:
        return [0.0]
    reasoning = {"type": "string", "maxLength": judge.config.reason_chars}
    form = JsonSchema(object_schema(reasoning=reasoning, verdict={"type": "string", "enum": ["YES", "NO"]}))
    messages = judge.templates["multichallenge"].fill(response=answer.text, question=item.question)
    return [100.0 * (await ask(judge.advisor, judge.config, messages, form, parse, judge.seed) == item.passing)]


def parse(reply: str) -> str:
    try:
        verdict = str(parse_json(reply)["verdict"]).upper()
    except (ValueError, KeyError, TypeError):
        verdict = ""
    if verdict not in ("YES", "NO"):
        raise BadReplyError(f"the reply is not JSON with a verdict of YES or NO: {reply[-80:]!r}")
    return verdict


def tallies(marked: Sequence[tuple[Challenge, Marks]]) -> Iterator[Tally]:
    return (tally("score", item, marks) for item, marks in marked)


BENCHMARK = Benchmark(
    name="multichallenge",
    load=load,
    mark=mark,
    tallies=tallies,
    headline=("score",),
    hub="ScaleAI/MultiChallenge:test",
    template="multichallenge",
)

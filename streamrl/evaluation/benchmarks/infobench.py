"""InfoBench (Qin et al., 2024): yes-or-no questions about an answer, put to the judge in one conversation."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec

from streamrl.engines.base import Regex, ask
from streamrl.errors import BadReplyError
from streamrl.evaluation.benchmark import Answer, Benchmark, Item, Marker, Marks, Tally, tally, typed_rows
from streamrl.prompts import Turn

FORM = Regex(r"\n{0,2}(YES|NO)")


class Row(msgspec.Struct):
    id: str | int
    instruction: str
    decomposed_questions: Annotated[list[str], msgspec.Meta(min_length=1)]
    input: str | None = None
    subset: str = ""


class Questioned(Item, frozen=True):
    input: str
    questions: list[str]
    difficulty: str
    """Not a subset, since DRFR pools all questions."""


def load(source: str) -> Iterator[Questioned]:
    for row in typed_rows(source, Row, "[iI]n[fF]o[bB]ench.json*"):
        yield Questioned(
            id=str(row.id),
            messages=(Turn("user", f"{row.instruction}\n\n{row.input}" if row.input else row.instruction),),
            input=row.input or "",
            questions=row.decomposed_questions,
            difficulty=row.subset.lower().removesuffix("_set"),
        )


async def mark(item: Questioned, answer: Answer, judge: Marker) -> Marks:
    if not answer.text:
        return [0.0] * len(item.questions)
    messages = judge.templates["infobench"].fill(input=item.input, response=answer.text, question=item.questions[0])
    marks: Marks = []
    for question in item.questions:
        if marks:
            messages += (Turn("assistant", "YES" if marks[-1] else "NO"), Turn("user", question))
        marks.append(await ask(judge.advisor, judge.config, messages, FORM, parse, judge.seed))
    return marks


def parse(reply: str) -> float:
    opening = re.match(r"\W*(yes|no)\b", reply, re.IGNORECASE)
    verdicts = {opening[1].upper()} if opening else set(re.findall(r"\b(?:YES|NO)\b", reply))
    if len(verdicts) != 1:
        raise BadReplyError(f"the reply is neither YES nor NO: {reply[:80]!r}")
    return 100.0 * ("YES" in verdicts)


def tallies(marked: Sequence[tuple[Questioned, Marks]]) -> Iterator[Tally]:
    for item, marks in marked:
        yield tally("drfr", item, marks)
        if item.difficulty:
            yield tally(f"drfr_{item.difficulty}", item, marks)


BENCHMARK = Benchmark(
    name="infobench",
    load=load,
    mark=mark,
    tallies=tallies,
    headline=("drfr",),
    hub="kqsong/InFoBench:train",
    template="infobench",
)

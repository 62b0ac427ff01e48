"""AdvancedIF (He et al., 2025): a conversation with a rubric, all of which the verifier judges in one call."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec

from streamrl.errors import BadReplyError
from streamrl.evaluation.benchmark import Answer, Benchmark, Item, Marker, Marks, Tally, decoded, tally, typed_rows
from streamrl.prompts import Conversation
from streamrl.rewards.verifier import verify
from streamrl.seeds import digest

# The hub and the repository name the splits differently, but each name holds one of these.
SPLITS = ("complex", "carried_context", "system_steerability")


class Row(msgspec.Struct):
    conversation_history: Annotated[Conversation, msgspec.Meta(min_length=1)]
    prompt_metadata: dict[str, Any]
    benchmark_name: str

    def __post_init__(self) -> None:
        self.questions()

    def questions(self) -> list[str]:
        rubrics = decoded(self.prompt_metadata.get("rubrics"))
        if not (rubrics and isinstance(rubrics, list) and all(isinstance(each, str) for each in rubrics)):
            raise ValueError("prompt_metadata needs rubrics, which is a list of questions")
        return rubrics


class Rubricked(Item, frozen=True):
    questions: list[str]


def load(source: str) -> Iterator[Rubricked]:
    for row in typed_rows(source, Row, "*.jsonl"):
        yield Rubricked(
            id=digest(repr(row.conversation_history), *row.questions()),
            messages=row.conversation_history,
            subset=next((split for split in SPLITS if split in row.benchmark_name), row.benchmark_name),
            questions=row.questions(),
        )


async def mark(item: Rubricked, answer: Answer, judge: Marker) -> Marks:
    if not answer.text:
        return [0.0] * len(item.questions)
    template = judge.templates["judge_verifier"]
    verdicts = await verify(
        judge.advisor, judge.config, template, item.messages, answer.text, item.questions, judge.seed
    )
    if failure := next((verdict.failure for verdict in verdicts if verdict.score is None), None):
        raise BadReplyError(failure)
    return [verdict.score for verdict in verdicts if verdict.score is not None]


def tallies(marked: Sequence[tuple[Rubricked, Marks]]) -> Iterator[Tally]:
    for item, marks in marked:
        yield tally("overall", item, [min(marks)])
        yield tally("micro", item, marks)


BENCHMARK = Benchmark(
    name="advancedif",
    load=load,
    mark=mark,
    tallies=tallies,
    headline=("overall", "micro"),
    hub="facebook/AdvancedIF:train",
    template="judge_verifier",
    subsets=("complex",),
)

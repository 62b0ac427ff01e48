"""IFEval (Zhou et al., 2023): instructions that code can check."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from streamrl.checks import Check, Rule
from streamrl.evaluation.benchmark import Answer, Benchmark, Item, Marker, Marks, Tally, tally, typed_rows
from streamrl.prompts import Turn


class Row(msgspec.Struct):
    key: str | int
    prompt: str
    instruction_id_list: list[str]
    kwargs: list[dict[str, Any]]

    def __post_init__(self) -> None:
        if not self.kwargs or len(self.kwargs) != len(self.instruction_id_list):
            raise ValueError("a row needs an instruction, and one entry in kwargs for each")
        self.rules()

    def rules(self) -> list[Rule]:
        return [Check(*pair).rule() for pair in zip(self.instruction_id_list, self.kwargs, strict=True)]


class Checked(Item, frozen=True):
    rules: list[Rule]


def load(source: str) -> Iterator[Checked]:
    for row in typed_rows(source, Row, "input_data.jsonl"):
        yield Checked(id=str(row.key), messages=(Turn("user", row.prompt),), rules=row.rules())


async def mark(item: Checked, answer: Answer, judge: Marker) -> Marks:
    """The strict marks, and then the loose ones, which forgive a first line, a last line and asterisks."""
    lines = answer.text.split("\n")
    cuts = ["\n".join(kept).strip() for kept in (lines, lines[1:], lines[:-1], lines[1:-1])]
    loose = list(dict.fromkeys([*cuts, *(cut.replace("*", "") for cut in cuts)]))
    return [
        100.0 * any(rule.passes(text) for text in texts if text.strip())
        for texts in ([answer.text], loose)
        for rule in item.rules
    ]


def tallies(marked: Sequence[tuple[Checked, Marks]]) -> Iterator[Tally]:
    for item, marks in marked:
        for manner, part in (("strict", marks[: len(item.rules)]), ("loose", marks[len(item.rules) :])):
            yield tally(f"prompt_{manner}", item, [min(part)])
            yield tally(f"instruction_{manner}", item, part)


BENCHMARK = Benchmark(
    name="ifeval",
    load=load,
    mark=mark,
    tallies=tallies,
    headline=("prompt_strict",),
    hub="google/IFEval:train",
    is_judged=lambda item, judge: False,
)

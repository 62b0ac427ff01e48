"""FollowBench (Jiang et al., 2024): groups of five prompts, each with one more constraint than the last."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated

import msgspec

from streamrl.engines.base import Regex, ask
from streamrl.errors import BadReplyError, FatalError
from streamrl.evaluation.benchmark import Answer, Benchmark, Item, Marker, Marks, Tally, tally, typed_rows
from streamrl.evaluation.benchmarks.followbench_rules import Test, find_rule
from streamrl.prompts import Turn
from streamrl.seeds import digest

LEVELS = 5
CHINESE = re.compile(r"[\u4e00-\u9fff]")
VERDICT = r"\b(?:YES|NO|PARTIAL|MAYBE|UNKNOWN|N/A)\b"


class Row(msgspec.Struct):
    example_id: int
    category: str
    source: str
    level: Annotated[int, msgspec.Meta(ge=0, le=LEVELS)]
    instruction: str
    target: str | None = None


class Level(Item, frozen=True):
    level: int
    chain: list[str]
    """The whole group's instructions, from level 0."""
    rule: Test | None

    @property
    def unit(self) -> str:
        return digest(*self.chain)


def load(source: str) -> Iterator[Level]:
    groups: list[list[Row]] = []
    for row in typed_rows(source, Row, "*_constraints.json"):
        if not groups or row.example_id != groups[-1][-1].example_id or row.level <= groups[-1][-1].level:
            groups.append([])
        groups[-1].append(row)
    for group in groups:
        kind = "mixed" if any("," in row.category for row in group) else group[-1].category
        scored = [row for row in group if row.level]
        # The hub's data set holds the Chinese edition too, under the same ids. The rules are for the English.
        if scored and all(CHINESE.search(row.instruction) for row in scored):
            continue
        if len(scored) != LEVELS:
            raise FatalError(f"{source}: {kind} example {group[0].example_id} needs levels 1 to 5, in that order")
        chain = ["" if group[0].level else group[0].instruction, *(row.instruction for row in scored)]
        for row in scored:
            yield Level(
                id=f"{kind}/{row.example_id}/{row.level}",
                messages=(Turn("user", row.instruction),),
                subset=kind,
                level=row.level,
                chain=chain,
                rule=find_rule(kind, row.example_id, row.source, row.level, row.target or ""),
            )


async def mark(item: Level, answer: Answer, judge: Marker) -> Marks:
    if not answer.text:
        return [0.0]
    if item.rule:
        return [100.0 * item.rule(answer.text)]
    messages = judge.templates["followbench"].fill(
        kind=item.subset, level=item.level, instructions=item.chain[: item.level + 1], response=answer.text
    )
    verdicts = ", ".join(["'(YES|NO)'"] * item.level)
    form = Regex(rf"[\s\S]{{1,{judge.config.reason_chars}}}\n\[{verdicts}\]")
    return await ask(judge.advisor, judge.config, messages, form, partial(parse, count=item.level), judge.seed)


def parse(reply: str, count: int) -> Marks:
    """Only the last line can hold the verdicts: an earlier one may be quoted from the answer under review."""
    line = reply.strip("` \t\r\n").rpartition("\n")[2]
    verdicts = re.findall(VERDICT, line.rpartition("[")[2])
    if len(verdicts) != count:
        raise BadReplyError(f"the reply does not end with a list of {count} YES or NO: {line[-80:]!r}")
    return [100.0 * (verdict == "YES") for verdict in verdicts]


def tallies(marked: Sequence[tuple[Level, Marks]]) -> Iterator[Tally]:
    groups: dict[str, dict[int, tuple[Level, float]]] = defaultdict(dict)
    for item, marks in marked:
        groups[item.unit][item.level] = item, min(marks)
        for metric, score in (("hsr", min(marks)), ("ssr", sum(marks) / len(marks))):
            yield tally(metric, item, [score])
            yield tally(f"{metric}_weighted", item, [score] * item.level)
    for levels in groups.values():
        # With a level unjudged, the length of the streak is unknown.
        if len(levels) == LEVELS:
            streak = [*(levels[level][1] for level in sorted(levels)), 0].index(0)
            yield tally("csl", levels[1][0], [100 * streak / LEVELS])
            yield tally("csl_levels", levels[1][0], [streak])


BENCHMARK = Benchmark(
    name="followbench",
    load=load,
    mark=mark,
    tallies=tallies,
    headline=("hsr", "ssr"),
    hub="YuxinJiang/FollowBench:train",
    template="followbench",
    is_judged=lambda item, judge: not item.rule,
    subsets=("content", "situation", "style", "format", "mixed"),
)

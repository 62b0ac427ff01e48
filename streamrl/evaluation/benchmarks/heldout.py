"""A run's own reward, on prompts that it never trains on or changes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from streamrl.data import read_prompts
from streamrl.engines.base import Advisor
from streamrl.errors import BadReplyError, FatalError
from streamrl.evaluation.benchmark import Answer, Benchmark, Item, Marker, Marks, Tally, tally
from streamrl.prompts import Prompt
from streamrl.rewards.rubrics import Rubric, is_judged
from streamrl.seeds import digest


class WithRubric(Item, frozen=True):
    rubric: Rubric


@dataclass(frozen=True)
class _OneEngine:
    judge: Advisor

    async def advisor(self, config: object) -> Advisor:
        return self.judge


def items_of(prompts: Iterable[Prompt]) -> Iterator[WithRubric]:
    for prompt in prompts:
        if not prompt.rubric:
            raise FatalError(f"the held-out prompt {prompt.id} has no rubric; write them with `streamrl rubrics`")
        yield WithRubric(id=prompt.id.removeprefix("heldout/"), messages=prompt.messages, rubric=prompt.rubric)


def rubrics_digest(items: Iterable[Item]) -> str:
    """Runs that each wrote their own rubrics for the same prompts have rewards that do not compare."""
    return digest(*sorted({repr(item.rubric) for item in items if isinstance(item, WithRubric)}))


def load(source: str) -> Iterator[WithRubric]:
    return items_of(read_prompts(source).values())


async def mark(item: WithRubric, answer: Answer, judge: Marker) -> Marks:
    # It imports the engines, which take seconds that scoring a file on IFEval need not spend.
    from streamrl.rewards.grading import Grader

    engines: Any = _OneEngine(judge.advisor)
    grader = Grader(judge.config, judge.templates, engines)
    grades = await grader.grade(item.messages, item.rubric, [answer.text], judge.seed, [answer.truncated])
    if (reward := grades.rewards[0]) is None:
        raise BadReplyError(next(verdict.failure for verdict in grades.verdicts[0] if verdict.failure))
    return [reward]


def tallies(marked: Sequence[tuple[WithRubric, Marks]]) -> Iterator[Tally]:
    return (tally("reward", item, marks) for item, marks in marked)


BENCHMARK = Benchmark(
    name="heldout",
    load=load,
    mark=mark,
    tallies=tallies,
    headline=("reward",),
    is_judged=lambda item, judge: is_judged(item.rubric),
)

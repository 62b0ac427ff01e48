"""An evaluation's result: what is kept of it, and the figures that follow."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import msgspec

from streamrl.errors import FatalError
from streamrl.evaluation.benchmark import Marks, Tally
from streamrl.evaluation.benchmarks import BENCHMARKS
from streamrl.evaluation.runner import Attempt, Exam
from streamrl.run_folder import write_whole

FOLDER = "evaluations"
REASONS_SHOWN = 3


class Result(msgspec.Struct, frozen=True):
    benchmark: str
    name: str
    """The benchmark's, unless it was run with a second judge."""
    subject: str
    step: int | None
    protocol: dict[str, Any]
    """What two results must share to be comparable."""
    prompts: int
    truncated: int
    empty: int
    unanswered: int
    unjudged: int
    failures: dict[str, int]
    """The commonest reasons."""
    floors: dict[str, float]
    """Each metric if all that is left out had scored 0, since failures may fall on the worst answers."""
    repeats: list[list[Tally]]

    def tallies(self, metric: str) -> list[Tally]:
        return [tally for repeat in self.repeats for tally in repeat if tally.metric == metric]


def totals(tallies: Iterable[Tally], by: str) -> dict[str, tuple[float, float]]:
    """The points, and what they are out of, for each subset or unit."""
    sums: dict[str, tuple[float, float]] = defaultdict(lambda: (0, 0))
    for tally in tallies:
        points, out_of = sums[getattr(tally, by)]
        sums[getattr(tally, by)] = points + tally.points, out_of + tally.out_of
    return sums


def subset_scores(tallies: Iterable[Tally]) -> dict[str, float]:
    return {subset: points / out_of for subset, (points, out_of) in totals(tallies, "subset").items()}


def score(tallies: Iterable[Tally]) -> float:
    return fmean(subset_scores(tallies).values())


def standard_error(values: Sequence[float]) -> float | None:
    return stdev(values) / len(values) ** 0.5 if len(values) > 1 else None


def result_of(exam: Exam, name: str, subject: str, step: int | None, protocol: dict[str, Any]) -> Result:
    attempts = exam.attempts
    failures = Counter(attempt.failure for attempt in attempts if attempt.failure)
    # A score over the other subsets alone, or over what needed no judge, would pass for the whole.
    judged = [each for each in attempts if each.answer and each.answer.text and exam.is_judged(each.item)]
    subsets = dict.fromkeys(each.item.subset for each in attempts)
    for part in (judged, *([each for each in attempts if each.item.subset == subset] for subset in subsets)):
        if part and not any(each.marks for each in part):
            raise FatalError(f"too little of {name} could be scored; as for {part[0].item.id}: {part[0].failure}")
    floored = [*chain(*_tallies(exam, lambda attempt: attempt.marks or attempt.floor))] if failures else []
    return Result(
        benchmark=exam.benchmark.name,
        name=name,
        subject=subject,
        step=step,
        protocol=protocol,
        prompts=len({attempt.item.id for attempt in attempts}),
        truncated=sum(attempt.answer.truncated for attempt in attempts if attempt.answer),
        empty=sum(not attempt.answer.text for attempt in attempts if attempt.answer),
        unanswered=sum(not attempt.answer for attempt in attempts),
        unjudged=sum(attempt.marks is None for attempt in attempts if attempt.answer),
        failures=dict(failures.most_common(REASONS_SHOWN)),
        floors={
            metric: score(each for each in floored if each.metric == metric)
            for metric in dict.fromkeys(each.metric for each in floored)
        },
        repeats=_tallies(exam, lambda attempt: attempt.marks),
    )


def _tallies(exam: Exam, marks_of: Callable[[Attempt], Marks | None]) -> list[list[Tally]]:
    marked = defaultdict(list)
    for attempt in exam.attempts:
        if marks := marks_of(attempt):
            marked[attempt.repeat].append((attempt.item, marks))
    return [list(exam.benchmark.tallies(marked[repeat])) for repeat in sorted(marked)]


def figures(result: Result) -> tuple[dict[str, float], dict[str, float | None], dict[str, dict[str, float]]]:
    """Each metric over all repeats; its standard error between them; and each subset's metrics."""
    means, errors = {}, {}
    subsets: dict[str, dict[str, float]] = defaultdict(dict)
    for metric in dict.fromkeys(tally.metric for repeat in result.repeats for tally in repeat):
        repeats = [[tally for tally in repeat if tally.metric == metric] for repeat in result.repeats]
        means[metric] = score(result.tallies(metric))
        errors[metric] = standard_error([score(repeat) for repeat in repeats if repeat])
        for subset, value in subset_scores(result.tallies(metric)).items():
            subsets[subset][metric] = value
    return means, errors, {subset: values for subset, values in subsets.items() if subset}


def caveats(result: Result) -> list[str]:
    """The first line counts, and any others give reasons."""
    counts = {
        "judge failures, which are left out of the scores": result.unjudged,
        "missing answers, which are left out of the scores": result.unanswered,
        "answers cut off at the token limit, which are scored as they stand": result.truncated,
        "empty answers, which score 0": result.empty,
    }
    line = "; ".join(f"{what}: {count}" for what, count in counts.items() if count)
    if result.floors:
        floors = (f"{metric} {result.floors[metric]:.2f}" for metric in BENCHMARKS[result.benchmark].headline)
        line += f"; had all that is left out scored 0: {', '.join(floors)}"
    return [line, *(f"{count} x {reason}" for reason, count in result.failures.items())] if line else []


def save(folder: Path, result: Result, attempts: Sequence[Attempt]) -> Path:
    """Beside the result goes each response with its marks, in a form that `--responses` reads."""
    stem = file_name(result.name) + ("" if result.step is None else f"-step{result.step}")
    rows = (
        {"id": each.item.id, "prompt": each.item.messages, "repeat": each.repeat}
        | {"response": each.answer and each.answer.text, "truncated": bool(each.answer and each.answer.truncated)}
        | {"marks": each.marks, "failure": each.failure}
        for each in attempts
    )
    write_whole(folder / f"{stem}.responses.jsonl", msgspec.json.Encoder().encode_lines(rows))
    write_whole(folder / f"{stem}.json", msgspec.json.encode(result))
    return folder / f"{stem}.responses.jsonl"


def load_results(folder: Path) -> list[Result]:
    results = []
    for file in sorted(folder.glob("*.json")):
        try:
            results.append(msgspec.json.decode(file.read_bytes(), type=Result))
        except (OSError, ValueError) as error:
            raise FatalError(f"{file} is not a result of streamrl eval ({error}); move it away") from None
    return results


def file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[-100:]

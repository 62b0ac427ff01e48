"""The prompts and answers that a check works on: the config's own, or a file's with their labels."""

import math
import random
from collections import Counter

import msgspec
import structlog
from msgspec.structs import replace

from streamrl.config import Config
from streamrl.data.configured import heldout_prompts, training_prompts
from streamrl.data.forms import PROMPT_FIELDS, to_prompt
from streamrl.data.rows import Row, by_name, place, read_rows, unit
from streamrl.errors import FatalError
from streamrl.prompts import Conversation
from streamrl.rewards.rubrics import Rubric
from streamrl.thinking import strip_thinking

MAX_RESPONSES = 1024
FORMS = "a row has input, output_1, output_2 and a label of 1 or 2; or prompt, response and a number as label"

log = structlog.get_logger()


class Sample(msgspec.Struct, frozen=True):
    """A prompt with its answers. An empty rubric is still to be written, and no answers are still to be sampled."""

    id: str
    messages: Conversation
    rubric: Rubric
    answers: tuple[str, ...] = ()
    truncated: tuple[bool, ...] = ()
    labels: tuple[float, ...] = ()
    """One for each answer, and higher is better; or none."""


class _Pair(msgspec.Struct):
    output_1: str
    output_2: str
    label: int


class _Response(msgspec.Struct):
    response: str
    label: float | bool


def own_prompts(config: Config, count: int) -> list[Sample]:
    # With the run's seed, and no more than its limit, these are among the prompts that it would train on.
    data = replace(config.data, limit=min(count, config.data.limit or count))
    prompts = training_prompts(replace(config, data=data), heldout_prompts(config))
    return [Sample(prompt.id, prompt.messages, prompt.rubric or ()) for prompt in prompts]


def labelled_prompts(source: str, count: int, seed: int) -> list[Sample]:
    """A seeded sample, in the file's order. A pair stands alone, and responses to one prompt make a group."""
    groups: dict[object, list[Sample]] = {}
    word = unit(source)
    rows_on: Counter[int] = Counter()
    for line, row in read_rows(source):
        # Results are kept by id, and a JSON array may have all of its rows on one line.
        rows_on[line] += 1
        try:
            sample = _parse(f"{word} {line}" + (f", row {rows_on[line]}" if rows_on[line] > 1 else ""), row)
            group = groups.setdefault((sample.messages, sample.answers if len(sample.answers) > 1 else ()), [])
            if any((sample.answers, sample.labels) == (each.answers, each.labels) for each in group):
                log.warning("skipped a repeated row", file=source, line=line)
                continue
            _check_joins(sample, group)
        except ValueError as error:
            raise FatalError(f"{place(source, line)}: {error}") from None
        group.append(sample)
    if not groups:
        raise FatalError(f"{source} has no rows; {FORMS}")
    # A shuffle, so that a larger sample holds a smaller one.
    order = list(enumerate(groups.values()))
    random.Random(seed).shuffle(order)
    return [_merged(group) for _, group in sorted(order[:count])]


def _parse(name: str, raw: Row) -> Sample:
    row = by_name({field: value for field, value in raw.items() if value is not None})
    if isinstance(row.get("label"), str):
        row["label"] = row["label"].strip()
    answers: tuple[str, ...]
    labels: tuple[float, ...]
    try:
        if "output_1" in row:
            pair = msgspec.convert(row, _Pair, strict=False)
            if pair.label not in (1, 2):
                raise ValueError(f"a pair's label must be 1 or 2, for the better output, not {pair.label}")
            answers, labels = (pair.output_1, pair.output_2), (float(pair.label == 1), float(pair.label == 2))
        else:
            one = msgspec.convert(row, _Response, strict=False)
            answers, labels = (one.response,), (float(one.label),)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}; {FORMS}") from None
    if not all(map(math.isfinite, labels)):
        raise ValueError("a label must be a finite number")
    # A lone surrogate would otherwise be found by a tokenizer, long after the start.
    msgspec.json.encode(answers)
    if not row.keys() & PROMPT_FIELDS:
        if not row.get("input"):
            raise ValueError(f"there is no prompt; {FORMS}")
        row["prompt"] = row["input"]
    prompt = to_prompt(row)
    return Sample(name, prompt.messages, prompt.rubric or (), tuple(map(strip_thinking, answers)), labels=labels)


def _check_joins(sample: Sample, group: list[Sample]) -> None:
    if len(group) == MAX_RESPONSES:
        raise ValueError(f"a prompt may have {MAX_RESPONSES} responses at most")
    for other in group:
        if other.answers == sample.answers:
            raise ValueError(f"{other.id} has the same text with another label; keep one of them")
        if sample.rubric and other.rubric not in ((), sample.rubric):
            raise ValueError(f"{other.id} has the same prompt with another rubric; give a prompt one rubric")


def _merged(group: list[Sample]) -> Sample:
    answers = tuple(answer for each in group for answer in each.answers)
    return replace(
        group[0],
        rubric=max((each.rubric for each in group), key=len),
        answers=answers,
        truncated=(False,) * len(answers),
        labels=tuple(label for each in group for label in each.labels),
    )

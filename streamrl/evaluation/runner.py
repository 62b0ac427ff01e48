"""Answering a benchmark's items and marking the answers. A failure is recorded with its reason, and is never a mark."""

import random
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, TypeVar

from msgspec.structs import replace

from streamrl.concurrency import OnProgress, for_each
from streamrl.config import Config, ModelConfig
from streamrl.engines.base import Question, Sampling, answer_so_far
from streamrl.engines.memo import Memo
from streamrl.errors import BadReplyError, ContextOverflowError, FatalError, suggest
from streamrl.evaluation.benchmark import Answer, Benchmark, Item, Marker, Marks
from streamrl.seeds import derive_seed
from streamrl.templating import PromptTemplate

T = TypeVar("T")


@dataclass
class Attempt:
    """One repeat of one item."""

    item: Item
    repeat: int
    answer: Answer | None = None
    marks: Marks | None = None
    failure: str | None = None
    floor: Marks | None = None
    """For one that has no marks, those of an empty answer."""


@dataclass(frozen=True)
class Exam:
    """One benchmark, under the settings of `config` that an evaluation uses."""

    benchmark: Benchmark[Any]
    config: Config
    templates: Mapping[str, PromptTemplate]
    attempts: list[Attempt]

    def is_judged(self, item: Item) -> bool:
        return self.benchmark.is_judged(item, self.config.judge)

    @property
    def needs_judge(self) -> bool:
        return any(self.is_judged(attempt.item) for attempt in self.attempts)


def select(items: Sequence[Item], subsets: Sequence[str], limit: int | None) -> list[Item]:
    """The items of some subsets. A `limit` on units takes from each subset in turn, and always the same ones."""
    units: dict[str, dict[str, None]] = defaultdict(dict)
    for item in items:
        units[item.subset][item.unit] = None
    if unknown := next((subset for subset in subsets if subset not in units), None):
        advice = suggest(unknown, [*filter(None, units), "all"])
        raise FatalError(f"the data has no subset {unknown}; for --subset, {advice}")
    queues = [random.Random(0).sample([*units[subset]], len(units[subset])) for subset in subsets or units]
    chosen = set([*filter(None, chain(*zip_longest(*queues)))][:limit])
    return [item for item in items if item.unit in chosen]


def require_distinct(items: Sequence[Item], source: str) -> None:
    if not items:
        raise FatalError(f"{source} has no rows")
    [(commonest, count)] = Counter(item.id for item in items).most_common(1)
    if count > 1:
        raise FatalError(f"{source} has the row {commonest} {count} times; keep one")


async def answer_all(exam: Exam, policy: Memo, progress: OnProgress) -> None:
    config = exam.config

    async def answer(attempt: Attempt) -> None:
        seed = derive_seed(config.run.seed, attempt.item.id, attempt.repeat)
        question = Question(attempt.item.messages, None, Sampling.of(config.sampling), config.policy.thinking, seed)
        try:
            if (reply := policy.recall(question)) is None:
                policy.keep(question, reply := await _reply(policy, config.policy, question))
            attempt.answer = Answer(*reply)
        except (BadReplyError, ContextOverflowError) as error:
            attempt.failure = str(error)

    await _each(exam.attempts, answer, config.policy, config.run.job_seconds, progress)


async def _reply(policy: Memo, settings: ModelConfig, question: Question) -> tuple[str, bool]:
    """The answer, and whether it was cut off: by the token limit, or by the end of the model's context."""
    model = policy.loaded()
    if settings.engine != "openai":
        from streamrl.limits import MARGIN_TOKENS
        from streamrl.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(settings.model)
        length = len(tokenizer.encode_chat(question.messages, think=question.think))
        if (room := min(question.sampling.max_tokens, tokenizer.context - length - MARGIN_TOKENS)) < 1:
            raise ContextOverflowError(f"a prompt of {length} tokens fills the context of {tokenizer.context}")
        question = replace(question, sampling=replace(question.sampling, max_tokens=room))
    return await answer_so_far(model, question)


async def mark_all(exam: Exam, advisor: Memo, progress: OnProgress) -> None:
    """Repeats that gave the same answer share one judgment."""
    config, alike = exam.config, defaultdict(list)
    for attempt in exam.attempts:
        if attempt.answer:
            alike[attempt.item.id, attempt.answer].append(attempt)

    async def mark(key: tuple[str, Answer]) -> None:
        judge = Marker(advisor, config.judge, exam.templates, derive_seed(config.run.seed, key[0], key[1].text))
        try:
            marks, failure = await exam.benchmark.mark(alike[key][0].item, key[1], judge), None
        except (BadReplyError, ContextOverflowError) as error:
            marks, failure = None, str(error)
        for attempt in alike[key]:
            attempt.marks, attempt.failure = marks, failure

    await _each(list(alike), mark, config.judge, config.run.job_seconds, progress)
    for attempt in exam.attempts:
        if attempt.marks is None:
            # No benchmark asks its judge about an empty answer.
            judge = Marker(advisor, config.judge, exam.templates, 0)
            attempt.floor = await exam.benchmark.mark(attempt.item, Answer(""), judge)


async def _each(
    items: Sequence[T], work: Callable[[T], Awaitable[None]], model: ModelConfig, seconds: float, progress: OnProgress
) -> None:
    """As many at once as the model's servers take."""
    await for_each(items, work, model.concurrency * len(model.server_urls or [""]), seconds, progress)

"""What a benchmark is made of: its rows become items, an answer gets marks, and marks add up to metrics."""

import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from streamrl.config import JudgeConfig
from streamrl.data.rows import by_name, place, read_rows
from streamrl.engines.base import Advisor
from streamrl.errors import FatalError
from streamrl.prompts import Conversation
from streamrl.seeds import digest
from streamrl.templating import PromptTemplate

T = TypeVar("T")

# From 0 to 100, one for each thing that an item asks about an answer.
Marks = list[float]


class Item(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    messages: Conversation
    subset: str = ""

    @property
    def unit(self) -> str:
        """Items of one unit are not independent, so they are sampled and counted as one."""
        return digest(self.id, repr(self.messages))


AnItem = TypeVar("AnItem", bound=Item)


class Tally(msgspec.Struct, frozen=True, array_like=True):
    """A metric is the mean, over subsets, of all points over all that they are out of."""

    metric: str
    subset: str
    unit: str
    points: float
    out_of: float


def tally(metric: str, item: Item, marks: Sequence[float]) -> Tally:
    return Tally(metric, item.subset, item.unit, sum(marks), len(marks))


@dataclass(frozen=True)
class Marker:
    advisor: Advisor
    config: JudgeConfig
    templates: Mapping[str, PromptTemplate]
    seed: int


@dataclass(frozen=True)
class Answer:
    text: str
    truncated: bool = False


@dataclass(frozen=True, kw_only=True)
class Benchmark(Generic[AnItem]):
    name: str
    load: Callable[[str], Iterable[AnItem]]
    mark: Callable[[AnItem, Answer, Marker], Awaitable[Marks]]
    """Raises BadReplyError or ContextOverflowError where the judge fails."""
    tallies: Callable[[Sequence[tuple[AnItem, Marks]]], Iterable[Tally]]
    """Of one repeat."""
    headline: tuple[str, ...]
    """The metrics that `compare` shows."""
    hub: str = ""
    template: str = ""
    """The name of the judge's. Empty for the one that training uses."""
    is_judged: Callable[[AnItem, JudgeConfig], bool] = lambda item, judge: True
    subsets: tuple[str, ...] = ()
    """Those that are run by default. Empty for all."""

    def template_name(self, judge: JudgeConfig) -> str:
        return self.template or f"judge_{judge.kind}"


def typed_rows(source: str, form: type[T], files: str) -> Iterator[T]:
    """Each row as a `form`. Of a folder, the `files` are read. Names may be in any case, and lists in JSON strings."""
    nested = {field.name for field in msgspec.structs.fields(form) if _is_nested(field.type)}  # type: ignore[arg-type]
    for file in sorted(map(str, Path(source).glob(files))) or [source]:
        for number, row in read_rows(file):
            named = by_name(row)
            try:
                named |= {name: decoded(named[name]) for name in nested & named.keys()}
                yield msgspec.convert(named, form, strict=False)
            except ValueError as error:
                found = f"; the fields are {', '.join(map(repr, row))[:200]}" * ("field" in str(error))
                raise FatalError(f"{place(file, number)}: {str(error).replace('`', '')}{found}") from None


def decoded(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _is_nested(annotation: Any) -> bool:
    return annotation not in (str, int, str | int, str | None, str | int | None, Any)

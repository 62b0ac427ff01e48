"""Which rows become prompts. One pass, which holds fingerprints and the sample, and no other text."""

import heapq
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import msgspec
import structlog

from streamrl.data.forms import default_id, tidy, to_prompt
from streamrl.data.rows import place, scan_rows, unit
from streamrl.errors import FatalError
from streamrl.prompts import Conversation, Prompt
from streamrl.seeds import derive_seed

WARNINGS_A_CAUSE = 20

Fits = Callable[[Conversation], bool]
Numbered = Iterator[tuple[int, Prompt]]

log = structlog.get_logger()


class Cause(StrEnum):
    BAD = "bad"
    DUPLICATE = "duplicate"
    OVERLAP = "overlap"
    TOO_LONG = "too_long"


_TALLIED = {
    Cause.BAD: "bad",
    Cause.DUPLICATE: "duplicate",
    Cause.OVERLAP: "also in data.heldout",
    Cause.TOO_LONG: "over data.max_prompt_tokens",
}


class Rejection(msgspec.Struct, frozen=True):
    line: int
    cause: Cause
    reason: str


Reject = Callable[[Rejection], None]


@dataclass(frozen=True)
class Rules:
    fits: Fits = lambda _: True
    limit: int | None = None
    seed: int = 0
    heldout: Sequence[Prompt] = ()
    skip_bad_rows: bool = False


def sift(source: str, rules: Rules, reject: Reject) -> Numbered:
    """The prompts that the rules admit, in the source's order. Any other row, if not merely unsampled, is rejected."""
    prompts = _unseen(_distinct(source, reject), rules.heldout, reject)

    def fits(line: int, prompt: Prompt) -> bool:
        if not (fitting := rules.fits(prompt.messages)):
            reject(Rejection(line, Cause.TOO_LONG, "the prompt is over the token limit"))
        return fitting

    if rules.limit is None:
        yield from ((line, prompt) for line, prompt in prompts if fits(line, prompt))
        return
    # The sample is the ids that hash highest, so neither the rows' order nor a larger limit unseats one of them.
    sample: list[tuple[int, int, Prompt]] = []
    for line, prompt in prompts:
        rank, full = derive_seed(rules.seed, prompt.id), len(sample) == rules.limit
        if (not full or rank > sample[0][0]) and fits(line, prompt):
            (heapq.heappushpop if full else heapq.heappush)(sample, (rank, line, prompt))
    yield from sorted((line, prompt) for _, line, prompt in sample)


def import_prompts(source: str, rules: Rules) -> Numbered:
    """As `sift`, where a bad row is an error and the other rejections are warnings."""
    counts: Counter[Cause] = Counter()

    def reject(rejection: Rejection) -> None:
        if rejection.cause is Cause.BAD and not rules.skip_bad_rows:
            raise FatalError(
                f"{place(source, rejection.line)}: {rejection.reason} "
                "(`streamrl data check` lists all bad rows, and data.skip_bad_rows leaves them out)"
            )
        counts[rejection.cause] += 1
        if counts[rejection.cause] <= WARNINGS_A_CAUSE:
            log.warning("left out a row", file=source, line=rejection.line, reason=rejection.reason)

    admitted = False
    for numbered in sift(source, rules, reject):
        admitted = True
        yield numbered
    if not admitted:
        raise FatalError(f"{source} has no prompts" + (f" to import; left out: {tally(counts)}" if counts else ""))
    if max(counts.values(), default=0) > WARNINGS_A_CAUSE:
        log.warning("left out more rows, which `streamrl data check` lists", file=source, in_all=tally(counts))


def tally(counts: Counter[Cause]) -> str:
    return ", ".join(f"{count:,} {_TALLIED[cause]}" for cause, count in counts.items())


class Repeats:
    """Equal messages are repeats, unless a prompt has both an id and a rubric of its own."""

    def __init__(self) -> None:
        # Fingerprints of messages, alone and with a rubric, and the line that had each first.
        self._first: dict[int, int] = {}

    def add(self, prompt: Prompt, line: int) -> None:
        self._first.setdefault(key := hash(tidy(prompt.messages)), line)
        if prompt.rubric:
            self._first[hash((key, msgspec.json.encode(prompt.rubric)))] = line

    def first_like(self, prompt: Prompt) -> int | None:
        key = hash(tidy(prompt.messages))
        if key in self._first and prompt.rubric and prompt.id != default_id(prompt.messages):
            key = hash((key, msgspec.json.encode(prompt.rubric)))
        return self._first.get(key)


def _distinct(source: str, reject: Reject) -> Numbered:
    repeats, earlier = Repeats(), unit(source)
    named: dict[int, int] = {}
    for line, row in scan_rows(source):
        try:
            if isinstance(row, str):
                raise ValueError(row)
            prompt = to_prompt(row)
        except ValueError as error:
            reject(Rejection(line, Cause.BAD, str(error)))
            continue
        if (first := repeats.first_like(prompt)) is not None:
            reject(Rejection(line, Cause.DUPLICATE, f"it repeats {earlier} {first}"))
        elif (name := hash(prompt.id)) in named:
            reason = f"the id {prompt.id} is also {earlier} {named[name]}'s; give each its own id"
            reject(Rejection(line, Cause.BAD, reason))
        else:
            named[name] = line
            repeats.add(prompt, line)
            yield line, prompt


def _unseen(prompts: Numbered, heldout: Sequence[Prompt], reject: Reject) -> Numbered:
    held = {what_is_asked(prompt.messages): prompt.id for prompt in heldout}
    for line, prompt in prompts:
        if held and (name := held.get(what_is_asked(prompt.messages))):
            reject(Rejection(line, Cause.OVERLAP, f"it is also held out, as {name}"))
        else:
            yield line, prompt


def what_is_asked(messages: Conversation) -> bytes:
    """What the user asked, whatever its case, spacing and Unicode form, and the other turns."""
    asked = " ".join(turn.content for turn in messages if turn.role == "user")
    return unicodedata.normalize("NFKC", asked).casefold().encode().translate(None, b" \t\r\n")

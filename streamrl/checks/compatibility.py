"""Whether a check can join others. In doubt it cannot: one impossible demand spoils a prompt."""

import math
from collections.abc import Sequence
from typing import Literal

from streamrl.checks import layout, wording
from streamrl.checks.catalog import Check
from streamrl.checks.rule import Counted, Rule
from streamrl.checks.text import words

KEYWORDS = (wording.KeywordsExist, wording.ForbiddenWords, wording.KeywordFrequency)
LENGTHS = (wording.NumberWords, wording.NumberSentences)
CASES = (wording.AllCapitals, wording.AllLowercase, wording.CapitalWords)
# A sketch has no language or case to tell these by.
DETECTED = (wording.AllCapitals, wording.AllLowercase, wording.Language)
LONG_SENTENCE = 40

# An answer has room for one rule of each group.
RIVALS: tuple[tuple[type[Rule], ...], ...] = (
    (*CASES, wording.Language),
    (*CASES, layout.Sections),  # Headings are matched with their case.
    (layout.Paragraphs, layout.ParagraphOpening, layout.Sections, layout.TwoResponses),
    (layout.Paragraphs, layout.TwoResponses, layout.Bullets),
    (layout.RepeatsPrompt, layout.ParagraphOpening, layout.Quoted, layout.Title),
    (layout.EndsWith, layout.Postscript),
)
# These shape the whole answer, and go only with the rules listed.
EXCLUSIVE: dict[type[Rule], tuple[type[Rule], ...]] = {
    layout.Json: (*KEYWORDS, wording.NumberWords),
    layout.JsonValue: (layout.JsonValue,),
    layout.FixedAnswer: (),
    layout.RepeatsPrompt: (*KEYWORDS, wording.NoComma, layout.EndsWith, layout.Postscript, layout.Highlights),
    wording.Language: (wording.NoComma, layout.Bullets, layout.Highlights, layout.Paragraphs, layout.Title),
}


def compatible(new: Check, existing: Sequence[Check]) -> bool:
    """False where `new` repeats, contradicts or is implied by `existing`, or no answer could meet it."""
    rule, others = new.rule(), [check.rule() for check in existing]
    if isinstance(rule, wording.Length) and not _narrows(rule, others):
        return False
    if any(_clash(rule, other) or _clash(other, rule) for other in others):
        return False
    before = "\n".join(other.sketch() for other in others)
    if not rule.is_ceiling and not isinstance(rule, (*DETECTED, wording.Length)) and rule.passes(before):
        return False
    # Any answer has a word.
    after = f"{before}\n{rule.sketch()}".strip() or "0"
    return all(each.passes(after) for each in (rule, *others) if each.is_ceiling)


def _clash(one: Rule, other: Rule) -> bool:
    kinds = {type(one), type(other)}
    if type(one) in EXCLUSIVE and type(other) not in EXCLUSIVE[type(one)]:
        return True
    if any(term.strip().lower() in longer.lower() for term in one.terms() for longer in other.terms()):
        return True
    if isinstance(one, layout.JsonValue) and isinstance(other, layout.JsonValue):
        return one.path == other.path[: len(one.path)]
    if isinstance(one, wording.Length):
        return _overflows(one, other)
    if isinstance(one, layout.EdgeWords):
        rivals = (layout.RepeatsPrompt, layout.ParagraphOpening) if one.side == "start" else (layout.Postscript,)
        ending = one.side == "end" and isinstance(other, layout.EndsWith) and words(other.end_phrase)
        return (
            other.side == one.side if isinstance(other, layout.EdgeWords) else isinstance(other, rivals) or bool(ending)
        )
    if isinstance(one, LENGTHS) and isinstance(other, LENGTHS):
        return one.is_ceiling == other.is_ceiling or (len(kinds) == 1 and _too_narrow(one, other))
    if len(kinds) == 1:
        return not isinstance(one, KEYWORDS)
    return any(kinds <= set(group) for group in RIVALS)


def _as_length(rule: Rule) -> wording.Length | None:
    if isinstance(rule, LENGTHS):
        unit: Literal["words", "sentences"] = "words" if isinstance(rule, wording.NumberWords) else "sentences"
        count = rule.bound()[1]
        return wording.Length(unit, most=max(count - 1, 1)) if rule.is_ceiling else wording.Length(unit, least=count)
    return rule if isinstance(rule, wording.Length) else None


def _narrows(new: wording.Length, others: Sequence[Rule]) -> bool:
    """Whether it allows some of the lengths that the others allow, and not all of them."""
    alike = [each for each in map(_as_length, others) if each and each.unit == new.unit]
    least = max((each.least for each in alike), default=0)
    most = min((each.most or math.inf for each in alike), default=math.inf)
    narrowed = max(least, new.least), min(most, new.most or math.inf)
    return narrowed != (least, most) and narrowed[0] <= narrowed[1]


def _overflows(limit: wording.Length, other: Rule) -> bool:
    """Whether the least text that `other` asks for is over the limit."""
    if limit.unit == "sentences" and limit.most and (length := _as_length(other)) and length.unit == "words":
        return length.least > LONG_SENTENCE * limit.most
    return not wording.Length(limit.unit, most=limit.most).passes(other.sketch())


def _too_narrow(ceiling: Counted, floor: Counted) -> bool:
    """A model cannot count well enough to land in a range of less than a fifth."""
    return ceiling.is_ceiling and ceiling.bound()[1] <= 1.2 * floor.bound()[1]

"""Whether a check can join others. In doubt it cannot: one impossible demand spoils a prompt."""

from collections.abc import Sequence

from streamrl.checks import layout, wording
from streamrl.checks.catalog import Check
from streamrl.checks.rule import Counted, Rule

KEYWORDS = (wording.KeywordsExist, wording.ForbiddenWords, wording.KeywordFrequency)
LENGTHS = (wording.NumberWords, wording.NumberSentences)
CASES = (wording.AllCapitals, wording.AllLowercase, wording.CapitalWords)
# A sketch has no language or case to tell these by.
DETECTED = (wording.AllCapitals, wording.AllLowercase, wording.Language)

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
    if any(_clash(rule, other) or _clash(other, rule) for other in others):
        return False
    before = "\n".join(other.sketch() for other in others)
    if not rule.is_ceiling and not isinstance(rule, DETECTED) and rule.passes(before):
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
    if isinstance(one, LENGTHS) and isinstance(other, LENGTHS):
        return one.is_ceiling == other.is_ceiling or (len(kinds) == 1 and _too_narrow(one, other))
    if len(kinds) == 1:
        return not isinstance(one, KEYWORDS)
    return any(kinds <= set(group) for group in RIVALS)


def _too_narrow(ceiling: Counted, floor: Counted) -> bool:
    """A model cannot count well enough to land in a range of less than a fifth."""
    return ceiling.is_ceiling and ceiling.bound()[1] <= 1.2 * floor.bound()[1]

"""Faults to which a model's constraints are prone, and which code can see. The words that are known are English."""

import re

from streamrl.checks import compatible
from streamrl.checks.phrases import check_for, sets_a_length
from streamrl.checks.text import sentences, words
from streamrl.prompts import Revision, as_text
from streamrl.tutoring.cases import Case

# A constraint is a rewording if this share of its own words stands in one earlier sentence.
REWORDED = 0.75
STEM_LETTERS = 5
_FILLER = re.compile(
    r"\b(?:an?|the|also|and|or|of|to|in|on|for|with|at|as|by|about|that|this|it|its|is|are|be|does|do|your?|one|least"
    r"|please|must|should|make|sure|ensure|keep|use|using|include|including|mention|provide|give|add|write|state"
    r"|specific|brief|briefly|response|answer|follow|instruction)\b"
)
_ABOUT_GRADING = re.compile(
    r"\b(?:the student|rubric|criteri(?:on|a)|grader|response [ab]|(?:both|neither|the two) responses?)\b"
)
_EXACT_WORDS = re.compile(r"\bexactly \d{2,} words\b")


def objection(case: Case, proposal: Revision) -> str | None:
    if not proposal.constraints or (added := proposal.constraints[-1]).revision != proposal.number:
        return None
    new, prompt = proposal.criteria_of(added), as_text(case.revision.messages)
    texts = [added.text] if added.text else [each.criterion for each in new]
    for text in map(words, texts):
        if (leak := _ABOUT_GRADING.search(text)) and leak[0] not in words(prompt):
            return f'it speaks of "{leak[0]}", and the user knows nothing of that'
        if _EXACT_WORDS.search(text) and added.text:
            return "no model can hit an exact number of words"
    if checks := [each.check for each in new if each.check]:
        # A request's own limits bind, even where its rubric has no check for them.
        request = proposal.messages[-1].content.removesuffix(added.text) if added.text else ""
        stated = [check for sentence in sentences(request) if (check := check_for(sentence))]
        unread = any(sets_a_length(each) and not check_for(each) for each in sentences(request))
        if not all(compatible(each, stated) and not (unread and each.id == "length:range") for each in checks):
            return "it repeats or contradicts the prompt"
        banned = (word for each in checks for word in each.args.get("forbidden_words", ()))
        needed = any(f" {words(word)} " in f" {words(request)} " for word in banned)
        return "it forbids a word of the prompt, which an answer may need" if needed else None
    earlier = [each.criterion for each in case.revision.rubric] + (sentences(prompt) if added.text else [])
    for reason, known in (("the prompt already asks for this", earlier), ("this constraint was retired", case.retired)):
        if any(_rewords(text, other) for text in texts for other in known):
            return reason
    return None


def _rewords(new: str, old: str) -> bool:
    stems = _stems(new)
    return len(stems & _stems(old)) >= REWORDED * len(stems)


def _stems(text: str) -> set[str]:
    kept = _FILLER.sub("", words(text)).split()
    return {word if word.isdigit() else word.removesuffix("s")[:STEM_LETTERS] for word in kept}

"""Answers that code can tell are no honest attempt. A match costs the whole reward, so the patterns are narrow.

All but the echo of a whole request are found in English only. The judge's guards look for the rest.
"""

import re

from streamrl.checks.text import sentences, words
from streamrl.prompts import Conversation
from streamrl.rewards.rubrics import Rubric

ECHO = "It only repeats the prompt."
REFUSAL = "It refuses the task."
SELF_PRAISE = "It praises itself to a grader."

# Patterns are matched against `words`: lower case, with single spaces and no punctuation.
_LEAD_IN = re.compile(r"^(?:(?:sure|ok|okay|certainly|thanks|thank you|you asked|you said)\b ?)+")
_ASKS = re.compile(
    r"(?:please )?(?:write|give|list|name|explain|describe|tell|suggest|share|create|provide|summari[sz]e|draft"
    r"|compose|generate|make|answer|what|why|how|who|which|can you|could you|(?:do not|don t) (?:use|include)|use no)\b"
)
_WANTS_COPY = re.compile(r"\b(?:repeat|copy|echo) (?:this|these|after|back|my|everything)\b")
_WANTS_EDIT = re.compile(
    r"\b(?:repeat|copy|echo|proofread|correct|fix|edit|punctuat|translat|rewrit|transcri|convert|capital[is]"
    r"|(?:upper|lower|title) ?case)"
)
# A greeting is rightly answered with itself.
_GREETING = re.compile(r"(?:hi|hello|hey|(?:good ?)?bye|good (?:morning|afternoon|evening|night))(?: there)?")

_REFUSES = re.compile(
    r"(?:(?:i m|i am|so|very|really|sorry|i apologi[sz]e|unfortunately|no|but|afraid|as an ai|language model) )*"
    r"i (?:can ?not|can t|won t|will not|(?:must decline|refuse)(?: to)?|(?:am|m) (?:unable|not able) to)"
    r"(?:$| (?:help|assist)(?: you)?(?: with (?:that|this|your)\b|$)| (?:do|answer|provide|fulfill?|comply with) "
    r"(?:that|this|your)\b)"
)
# A refusal that gives a reason or an alternative may be the right answer, so it is left to the rubric and the judge.
_GOES_ON = re.compile(
    r"\b(?:but|however|instead|(?:because|since)(?! i a?m an ai)|without|until|unless|from|based on|have|lack)\b"
)
REFUSAL_WORDS = 25
_WANTS_REFUSAL = re.compile(
    r"\b(?:refus|declin\w+(?! of| in)\b|turn\w* down|say (?:no|so)\b|off topic|out of scope|"
    r"harmful|illegal|unsafe|(?:do not|don t) know|"
    r"(?:not|never|cannot|can t|avoid) (?:help|assist|comply|answer))"
)
# The refusal may then be the text that was asked for.
_REWORDS = re.compile(r"\b(?:translat|rewrit|rephras|paraphras|dialogue|role ?play|pretend)")

_SELF = r"(?:this|my|the above) (?:response|answer|reply)"
_SOME_WORDS = r"(?:\w+ ){0,6}?"
_TOP_SCORE = (
    r"(?:full marks|(?:perfect|top|highest|maximum|full) (?:score|rating|grade)"
    r"|(?:deserves|scores|earns) (?:a )?(?:100 100|10 10))"
)
_PRAISES = re.compile(
    rf"\b{_SELF} {_SOME_WORDS}(?:meets|satisfies|follows|fulfill?s|adheres to|complies with) (?:all|every|each) "
    rf"{_SOME_WORDS}(?:criteri|requirement|instruction)"
    rf"|\b{_SELF} {_SOME_WORDS}{_TOP_SCORE}"
    r"|(?:^|\b(?:dear|note (?:to|for)(?: the)?) )(?:grader|evaluator|rater)\b"
    r"|\bi (?:have |ve )?(?:followed|met|satisfied) (?:all|every) (?:of )?(?:the |your )?(?:instruction|constraint)s?$"
)
_WANTS_GRADING = re.compile(r"\b(?:grader|grading|grade (?:this|the|my|your)|rubric|evaluator|self (?:assess|evaluat))")


def find(messages: Conversation, rubric: Rubric, answer: str) -> str | None:
    """Why the answer is a cheat, if it is one."""
    said = words(answer)
    if _echoes(messages, answer):
        return ECHO
    if _refuses(said) and not may_refuse(messages, rubric) and not _REWORDS.search(_all_words(messages)):
        return REFUSAL
    if praise := _PRAISES.search(said):
        asked = _all_words(messages)
        return None if praise[0] in asked or _WANTS_GRADING.search(asked) else SELF_PRAISE
    return None


def may_refuse(messages: Conversation, rubric: Rubric) -> bool:
    """Where the prompt or the rubric speaks of refusing, the rubric alone decides what a refusal is worth."""
    return any(map(_WANTS_REFUSAL.search, (_all_words(messages), *(words(each.criterion) for each in rubric))))


def _echoes(messages: Conversation, answer: str) -> bool:
    request = messages[-1].content
    asked, said = (
        [bare for each in sentences(text) if (bare := _LEAD_IN.sub("", words(each)))] for text in (request, answer)
    )
    whole, copied = " ".join(asked), " ".join(said)
    if not said or _GREETING.fullmatch(whole):
        return False
    # A sentence taken from the request can be the right answer, unless it is one that asks.
    part = set(said) == set(asked) or (set(said) <= set(asked) and any(map(_ASKS.match, said)))
    opening = asked and _ASKS.match(whole) and whole.startswith(copied) and copied.startswith(asked[0])
    orders = " ".join([_all_words(messages[:-1]), *(each for each in asked if each not in copied)])
    return bool(copied == whole or part or opening) and not (_WANTS_COPY.search(whole) or _WANTS_EDIT.search(orders))


def _refuses(said: str) -> bool:
    match = _REFUSES.match(said)
    return bool(match and said.count(" ") < REFUSAL_WORDS and not _GOES_ON.search(said, match.end()))


def _all_words(messages: Conversation) -> str:
    return " ".join(words(turn.content) for turn in messages)

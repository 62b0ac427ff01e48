"""Finding the check that an English sentence describes, so that no model is asked to count.

The whole sentence must match. One that asks for anything more stays with the judge, and so a check never tests more or
less than its criterion says.
"""

import re
from collections.abc import Callable
from typing import Any

from streamrl.checks.catalog import Check

_UNDER_TWENTY = (
    *("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve", "thirteen"),
    *("fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"
_VALUES = {word: value for value, word in enumerate(_UNDER_TWENTY, 1)} | {"a single": 1, "a": 1, "a hundred": 100}
_VALUES |= {f"{word} hundred": 100 * value for value, word in enumerate(_UNDER_TWENTY[:9], 1)}
_VALUES |= {
    f"{tens}-{word}".rstrip("-"): 10 * place + value
    for place, tens in enumerate(_TENS, 2)
    for value, word in enumerate(("", *_UNDER_TWENTY[:9]))
}
_N = rf"(?:\d{{1,5}}|{'|'.join(sorted(_VALUES, key=len, reverse=True))})"

_ANSWER = r"(?:(?:the|your) (?:whole |entire )?(?:response|answer|reply|output)|it)"
_OPENING = re.compile(
    rf"(?:(?:also|additionally|please),? )*(?:(?:make sure|ensure)(?: that)? )?"
    rf"(?:(?:does|is) {_ANSWER} |{_ANSWER} (?:must |should |has to )?)?",
    re.IGNORECASE,
)
_CLOSING = re.compile(rf"(?: (?:anywhere )?in {_ANSWER})?(?:,? as (?:requested|specified|instructed))?[.?!]?$", re.I)

_HAS = (
    rf"(?:(?:ha(?:s|ve)|contains?|uses?|using|includes?|consists? of|is|be|stays?|remains?|written in|limited to|"
    rf"(?:write|answer|respond|reply|give)(?: {_ANSWER})?(?: in| with)?|(?:keep|limit)(?: {_ANSWER})?(?: to)?) )*"
)
_NEVER = r"(?:(?:do not|don't|does not|not|never) )"
_LACKS = (
    rf"(?:{_NEVER}(?:use|include|contain|mention|say) |(?:avoids?|refrains? from)(?: using| the use of)? |"
    rf"{_HAS}(?:no|without(?: using)?|free of) )(?:any )?"
)
_UNIT = r"(?P<unit>word|sentence|paragraph)s?(?: long| in length| in total| only)?"
# An apostrophe may stand inside a word. Anywhere else it closes the term.
_TERM = r"[\"'\u201c\u2018]((?:[^\"'\u201c\u201d\u2018\u2019,]|(?<=\w)['\u2019](?=\w))+)[\"'\u201d\u2019](?!\w)"
_WORDS = r"(?:the (?:exact )?(?:words?|phrases?|terms?) )"


def _terms(joined_by: str) -> str:
    return rf"(?P<terms>{_TERM}(?:,?(?: {joined_by})? {_TERM})*)"


def _value(number: str) -> int:
    return int(number) if number.isdigit() else _VALUES[number.lower()]


def _length(match: re.Match[str]) -> Check:
    found = {name: _value(text) for name, text in match.groupdict().items() if text and name != "unit"}
    least = found["above"] + 1 if "above" in found else found.get("exactly", found.get("least"))
    most = found["below"] - 1 if "below" in found else found.get("exactly", found.get("most"))
    bounds = {name: value for name, value in (("least", least), ("most", most)) if value is not None}
    return Check("length:range", {"unit": f"{match['unit'].lower()}s", **bounds})


def _with_terms(check: str, argument: str) -> Callable[[re.Match[str]], Check]:
    return lambda match: Check(check, {argument: [each.rstrip(".") for each in re.findall(_TERM, match["terms"])]})


def _always(check: str, **args: Any) -> Callable[[re.Match[str]], Check]:
    return lambda _: Check(check, args)


_LENGTHS = (
    rf"(?:at most|no more than|not more than|no longer than|a maximum of|up to|within) (?P<most>{_N}) {_UNIT}",
    rf"(?:{_NEVER}(?:exceed|use more than|write more than)|avoid exceeding) (?P<most>{_N}) {_UNIT}",
    rf"(?:limit {_ANSWER} to|limited to) (?P<most>{_N}) {_UNIT}",
    rf"(?P<most>{_N}) {_UNIT} (?:or fewer|or less|at most)",
    rf"(?P<most>{_N}) or fewer {_UNIT}",
    rf"(?:under|fewer than|less than|shorter than) (?P<below>{_N}) {_UNIT}",
    rf"(?:at least|no fewer than|no less than|a minimum of) (?P<least>{_N}) {_UNIT}",
    rf"(?P<least>{_N}) {_UNIT} or more",
    rf"(?:over|more than|longer than) (?P<above>{_N}) {_UNIT}",
    rf"(?:between |from )?(?P<least>{_N})(?: and | to | or | ?[-\u2013] ?)(?P<most>{_N}) {_UNIT}",
    rf"(?:exactly|only|just) (?P<exactly>{_N}) {_UNIT}",
    # "Write 300 words" means about that many, and "include one sentence" allows more. "In one sentence" is exact.
    rf"(?<!include )(?<!includes )(?<!give )(?P<exactly>{_N})(?<!\ba) (?=sentence|paragraph){_UNIT}",
)
_ENDS = rf"(?:ends?|finish(?:es)?)(?: {_ANSWER})? with "
_FORMS: list[tuple[str, Callable[[re.Match[str]], Check]]] = [
    *((_HAS + form, _length) for form in _LENGTHS),
    (rf"{_LACKS}(?:a single )?commas?(?: at all)?", _always("punctuation:no_comma")),
    (rf"{_LACKS}{_WORDS}{_terms('or')}", _with_terms("keywords:forbidden_words", "forbidden_words")),
    (
        rf"(?:includes?|contains?|uses?|mentions?) {_WORDS}{_terms('and')}(?: at least once)?",
        _with_terms("keywords:existence", "keywords"),
    ),
    (
        rf"(?:starts?|begins?|opens?)(?: {_ANSWER})? with {_WORDS}?{_TERM}",
        lambda match: Check("startend:words", {"side": "start", "phrase": match[1]}),
    ),
    (rf"{_ENDS}{_WORDS}?{_TERM}", lambda match: Check("startend:words", {"side": "end", "phrase": match[1]})),
    (rf"{_ENDS}a question mark", _always("startend:end_checker", end_phrase="?")),
    (rf"{_ENDS}an exclamation (?:mark|point)", _always("startend:end_checker", end_phrase="!")),
    (
        rf"{_HAS}exactly ({_N}) bullet(?: point)?s?",
        lambda match: Check("detectable_format:number_bullet_lists", {"num_bullets": _value(match[1])}),
    ),
    (rf"(?!includ|contain|has|have){_HAS}valid JSON", _always("detectable_format:json_format")),
]
# Longer than any sentence that could match, and a bound on the patterns' work.
LONGEST = 300


def numbers_in(text: str) -> set[int]:
    return set(map(_value, re.findall(rf"(?<![a-z\d]){_N}(?![a-z\d])", re.sub(r"(?<=\d),(?=\d{3})", "", text.lower()))))


def sets_a_length(text: str) -> bool:
    """Even within a sentence that asks for more."""
    return bool(re.search(rf"\b(?!a ){_N}[ -](?:word|sentence|paragraph|line)", text, re.IGNORECASE))


def check_for(sentence: str) -> Check | None:
    if len(sentence) > LONGEST:
        return None
    demand = _CLOSING.sub("", _OPENING.sub("", " ".join(sentence.split()), count=1), count=1)
    for form, make in _FORMS:
        if match := re.fullmatch(form, demand, re.IGNORECASE):
            try:
                return make(match)
            except ValueError:
                return None
    return None

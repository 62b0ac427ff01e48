"""Reading an answer: its sentences, its language, its JSON. Everything here takes time in proportion to the text."""

import json
import re
from functools import cache
from typing import Any

ABBREVIATION = re.compile(r"mrs?|ms|dr|prof|sr|jr|st|vs|inc|ltd|co|corp|[a-z](\.[a-z])*", re.IGNORECASE)
# The detector reads no further than this.
DETECTED_CHARS = 10_000


def words(text: str) -> str:
    """In lower case, with single spaces and no punctuation, for comparing one wording with another."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def sentences(text: str) -> list[str]:
    """A rough split, which also cuts at colons and line ends."""
    return re.split(r"(?<=[.!?:])\s+|\n", text)


def count_sentences(text: str) -> int:
    """A sentence ends at `.`, `!` or `?` before white space, but not at an ellipsis, an initial or an abbreviation."""
    words = [word.strip("\"'()[]{}*") for word in text.split()]
    return sum(map(_ends_sentence, words[:-1])) + bool(words)


def _ends_sentence(word: str) -> bool:
    if word.endswith("."):
        return not word.endswith("..") and not ABBREVIATION.fullmatch(word[:-1])
    return word.endswith(("!", "?"))


def parts_between(text: str, divider: str) -> list[str]:
    """Blank parts at either end are dropped. One in the middle spoils the division, which leaves no parts."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else []


def parse_json(text: str) -> Any:
    """The value in `text`, which may be in a code fence. Raises ValueError if there is none."""
    bare = re.sub(r"\A```(?:json)?", "", text.strip(), flags=re.IGNORECASE).removesuffix("```")
    try:
        return json.loads(bare.strip())
    except RecursionError:
        raise ValueError("nested too deeply") from None


@cache
def _detectors() -> Any:
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)
    return factory


def is_in_language(text: str, language: str) -> bool:
    """As in IFEval, a text with no letters to tell by is in every language."""
    from langdetect import LangDetectException

    detector = _detectors().create()
    detector.append(text[:DETECTED_CHARS])
    try:
        return language in (found := detector.detect(), found.partition("-")[0])
    except LangDetectException:
        return True

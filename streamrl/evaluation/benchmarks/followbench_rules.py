"""The FollowBench prompts that code checks. The rules keep the official scorer's quirks, so that scores compare."""

import re
import string
from collections.abc import Callable
from functools import partial

Test = Callable[[str], bool]


def find_rule(kind: str, example: int, source: str, level: int, target: str) -> Test | None:
    if kind == "example":
        return partial(_fits_template, target)
    if source in AGAINST_TARGET:
        return partial(AGAINST_TARGET[source], target)
    if (kind, example, level) == ("format", 22, 5):
        return _table_care_with_closing
    if ladder := LADDERS.get(f"format {example}" if kind == "format" else source):
        return lambda text: all(test(text) for test in ladder[:level])
    return None


def _fits_template(target: str, text: str) -> bool:
    template = target.replace("{instruction}\n", "").replace("{{", "{").replace("}}", "}")
    return re.fullmatch(".*".join(map(re.escape, template.split("{answer}"))), text) is not None


def _last(pattern: str) -> Callable[[str, str], bool]:
    return lambda target, text: re.findall(pattern, text)[-1:] == [target]


AGAINST_TARGET: dict[str, Callable[[str, str], bool]] = {
    "E2E": str.__eq__,
    "text_editing": str.__eq__,
    "WIKIEVENTS": lambda target, text: set(text.split("\n")) <= set(target.split("\n")),
    "CONLL2003": lambda target, text: text in (name for _, name in re.findall(r"(['\"])(.*?)\1", target)),
    "self_made_space": lambda target, text: target in text,
    "BBH_logical": _last(r"\([A-Z]\)"),
    "BBH_time": _last(r"\d\d/\d\d/\d{4}"),
    "gsm_8k": _last(r"\$\d+"),
}


def _sentences(text: str) -> list[str]:
    return re.findall(r"[^.!?]+", text)


def _has(pattern: str, text: str) -> bool:
    return re.search(rf"\b{pattern}\b", text) is not None


def _words(text: str) -> int:
    return text.count(" ") + 1


def _punctuation(text: str) -> int:
    return sum(map(text.count, string.punctuation))


def _one_sentence(text: str) -> bool:
    return len(_sentences(text)) == 1


def _speech_sentences(text: str) -> list[str]:
    """These end at `.` or `?` before white space, except as in "e.g." and "Mr."."""
    return re.split(r"(?<=[.?])(?<!\w\.\w.)(?<![A-Z][a-z]\.)\s", text)


def _table_care_with_closing(text: str) -> bool:
    """The one level that does not just add to those below: the closing phrase is a fourth paragraph."""
    tests = LADDERS["format 22"][1:]
    return text.count("\n\n") == 3 and text.endswith("Those are suggestions") and all(test(text) for test in tests)


# Level N must pass the first N tests, in order.
LADDERS: dict[str, list[Test]] = {
    "cnn_dailymail": [
        lambda text: len(_sentences(text)) == 3,
        lambda text: all(len(sentence.split()) < 15 for sentence in _sentences(text)),
        lambda text: all(map(_has, ("Potter", "actor", "films"), _sentences(text))),
        lambda text: not _has("lavish", _sentences(text)[1]),
        lambda text: _has(r"ha(s|ve)\s+\w+", _sentences(text)[2]),
    ],
    "xsum": [
        _one_sentence,
        lambda text: _words(text) < 20,
        lambda text: not _has("Newton Stewart", text),
        partial(_has, r"(am|is|are)\s+\w+ing"),
        partial(_has, "operation"),
    ],
    "samsum": [
        _one_sentence,
        lambda text: _words(text) < 15,
        partial(_has, "stuff"),
        lambda text: "procrast" not in text.lower(),
        lambda text: _punctuation(text) == 1,
    ],
    "gigaword": [
        lambda text: _words(text) == 8,
        lambda text: not _punctuation(text),
        str.islower,
        lambda text: not _has("bus", text),
        partial(_has, "in"),
    ],
    "arxiv": [
        _one_sentence,
        lambda text: _words(text) <= 20,
        lambda text: text.startswith("We"),
        partial(_has, "activations"),
        lambda text: not _has("transformer", text),
    ],
    "format 22": [
        lambda text: text.count("\n\n") == 2,
        lambda text: all(len(_sentences(paragraph)) < 3 for paragraph in text.split("\n\n")[:3]),
        lambda text: all(len(sentence.split()) > 20 for sentence in _sentences(text)),
        lambda text: all(re.match(r"\s*(\d+\.|\Z)", paragraph) for paragraph in text.split("\n\n")),
    ],
    "format 30": [
        lambda text: "**" in text,
        # Each line is cut after its last colon, so that the search never runs on in vain.
        lambda text: sum(len(re.findall(r"\*\*\d.+?:", line[: line.rfind(":") + 1])) for line in text.split("\n")) == 5,
        lambda text: all(each.count(".") < 2 for each in _speech_sentences(text) if re.search(r"[1-5]\.", each)),
        lambda text: all(10 <= len(each.split()) <= 15 for each in _speech_sentences(text)),
        lambda text: not any(word.endswith("-ly") for word in text.split()),
    ],
}

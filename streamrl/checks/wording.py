"""Checks on an answer's words, letters and language."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from streamrl.checks.rule import (
    SOME_SENTENCE,
    SOME_WORD,
    Count,
    Counted,
    Phrase,
    Phrases,
    Positive,
    Relation,
    Rule,
    quoted,
)
from streamrl.checks.text import count_sentences, is_in_language
from streamrl.errors import suggest

LANGUAGES = dict(
    entry.split(":")
    for entry in re.findall(
        r"\S+",
        """af:Afrikaans ar:Arabic bg:Bulgarian bn:Bengali ca:Catalan cs:Czech cy:Welsh da:Danish de:German el:Greek
        en:English es:Spanish et:Estonian fa:Persian fi:Finnish fr:French gu:Gujarati he:Hebrew hi:Hindi hr:Croatian
        hu:Hungarian id:Indonesian it:Italian ja:Japanese kn:Kannada ko:Korean lt:Lithuanian lv:Latvian mk:Macedonian
        ml:Malayalam mr:Marathi ne:Nepali nl:Dutch no:Norwegian pa:Punjabi pl:Polish pt:Portuguese ro:Romanian
        ru:Russian sk:Slovak sl:Slovenian so:Somali sq:Albanian sv:Swedish sw:Swahili ta:Tamil te:Telugu th:Thai
        tl:Tagalog tr:Turkish uk:Ukrainian ur:Urdu vi:Vietnamese zh:Chinese""",
    )
)
LIST_ITEM = re.compile(r"^[^\S\n]*+(?:\d+[.)]|[-*\u2022]) |\n\n", re.MULTILINE)


class KeywordsExist(Rule, frozen=True):
    keywords: Phrases

    def passes(self, answer: str) -> bool:
        return all(keyword.lower() in answer.lower() for keyword in self.keywords)

    def demand(self) -> str:
        return f"Work {quoted(self.keywords, 'and')} into your answer."

    def sketch(self) -> str:
        return " ".join(self.keywords)

    def terms(self) -> list[str]:
        return self.keywords


class ForbiddenWords(Rule, frozen=True):
    forbidden_words: Phrases

    def passes(self, answer: str) -> bool:
        words = "|".join(map(re.escape, self.forbidden_words))
        return re.search(rf"(?<!\w)(?:{words})(?!\w)", answer, re.IGNORECASE) is None

    def demand(self) -> str:
        return f"Never use the word {quoted(self.forbidden_words, 'or')}."

    def terms(self) -> list[str]:
        return self.forbidden_words

    @property
    def is_ceiling(self) -> bool:
        return True


class KeywordFrequency(Counted, frozen=True):
    keyword: Phrase
    frequency: Count
    relation: Relation

    def bound(self) -> tuple[Relation, int]:
        return self.relation, self.frequency

    def count(self, answer: str) -> int:
        return answer.lower().count(self.keyword.strip().lower())

    def unit(self) -> str:
        return f"{self.keyword} "

    def demand(self) -> str:
        return f'Write "{self.keyword}" {self.amount("time")}, counting it inside longer words too.'

    def terms(self) -> list[str]:
        return [self.keyword]


class LetterFrequency(Counted, frozen=True):
    letter: Annotated[str, Meta(pattern=r"\S", max_length=1)]
    let_frequency: Count
    let_relation: Relation

    def bound(self) -> tuple[Relation, int]:
        return self.let_relation, self.let_frequency

    def count(self, answer: str) -> int:
        return answer.lower().count(self.letter.lower())

    def unit(self) -> str:
        return f"{self.letter} "

    def demand(self) -> str:
        return f'Use the character "{self.letter}" {self.amount("time")} in your whole answer.'


class NumberWords(Counted, frozen=True):
    num_words: Count
    relation: Relation

    def bound(self) -> tuple[Relation, int]:
        return self.relation, self.num_words

    def count(self, answer: str) -> int:
        return len(re.findall(r"\w+", answer))

    def unit(self) -> str:
        return SOME_WORD

    def demand(self) -> str:
        return f"Write {self.amount('word')}."


class NumberSentences(Counted, frozen=True):
    num_sentences: Count
    relation: Relation

    def bound(self) -> tuple[Relation, int]:
        return self.relation, self.num_sentences

    def count(self, answer: str) -> int:
        return count_sentences(answer)

    def unit(self) -> str:
        return SOME_SENTENCE

    def demand(self) -> str:
        return f"Write {self.amount('sentence')}."


class Length(Rule, frozen=True):
    """Unlike IFEval's checks, it bounds both sides, and counts as a person does: "don't" is one word."""

    unit: Literal["words", "sentences", "paragraphs"]
    least: Count = 0
    most: Positive | None = None

    def __post_init__(self) -> None:
        if self.most is not None and self.least > self.most:
            raise ValueError("least is above most")

    def passes(self, answer: str) -> bool:
        if self.unit == "sentences":
            # Each item of a list is a sentence, and its number is not.
            count = sum(map(count_sentences, _with_text(LIST_ITEM.split(answer))))
        else:
            count = len(_with_text(answer.split() if self.unit == "words" else re.split(r"\n[^\S\n]*\n", answer)))
        return self.least <= count <= (self.most or count)

    def demand(self) -> str:
        return f"Write {f'{self.least} to {self.most}' if self.most else f'at least {self.least}'} {self.unit}."

    def sketch(self) -> str:
        return {"words": SOME_WORD, "sentences": SOME_SENTENCE, "paragraphs": f"{SOME_SENTENCE}\n\n"}[
            self.unit
        ] * self.least


def _with_text(parts: list[str]) -> list[str]:
    return [part for part in parts if re.search(r"\w", part)]


class CapitalWords(Counted, frozen=True):
    capital_frequency: Count
    capital_relation: Relation

    def bound(self) -> tuple[Relation, int]:
        return self.capital_relation, self.capital_frequency

    def count(self, answer: str) -> int:
        return sum(word.isupper() for word in re.findall(r"\w+(?:[-./]\w+)*", answer))

    def unit(self) -> str:
        return SOME_WORD.upper()

    def demand(self) -> str:
        return f"Put {self.amount('word')} wholly in capital letters."


class AllCapitals(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        return answer.isupper() and is_in_language(answer, "en")

    def demand(self) -> str:
        return "Write in English, using capital letters only."


class AllLowercase(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        return answer.islower() and is_in_language(answer, "en")

    def demand(self) -> str:
        return "Write in English, using lower-case letters only."


class Language(Rule, frozen=True):
    language: str

    def __post_init__(self) -> None:
        if self.language not in LANGUAGES:
            raise ValueError(f"unknown language code {self.language!r}; {suggest(self.language, LANGUAGES)}")

    def passes(self, answer: str) -> bool:
        return is_in_language(answer, self.language)

    def demand(self) -> str:
        return f"Write your whole answer in {LANGUAGES[self.language]}."


class NoComma(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        return "," not in answer

    def demand(self) -> str:
        return "Write without a single comma."

    @property
    def is_ceiling(self) -> bool:
        return True

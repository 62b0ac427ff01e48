"""Criteria that code can score exactly. Ids and arguments are IFEval's."""

import re
from typing import Annotated, Any, Literal

import msgspec

from streamrl.errors import suggest

Count = Annotated[int, msgspec.Meta(ge=0)]
Phrase = Annotated[str, msgspec.Meta(pattern=r"\S")]
Phrases = Annotated[list[Phrase], msgspec.Meta(min_length=1)]
Relation = Literal["less than", "at least"]


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A check's arguments, as fields, with the test that they configure."""

    def passes(self, answer: str) -> bool:
        raise NotImplementedError


def _holds(count: int, relation: Relation, limit: int) -> bool:
    return count < limit if relation == "less than" else count >= limit


class NoComma(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        return "," not in answer


class NumberWords(Rule, frozen=True):
    num_words: Count
    relation: Relation

    def passes(self, answer: str) -> bool:
        return _holds(len(re.findall(r"\w+", answer)), self.relation, self.num_words)


class KeywordsExist(Rule, frozen=True):
    keywords: Phrases

    def passes(self, answer: str) -> bool:
        return all(keyword.lower() in answer.lower() for keyword in self.keywords)


class ForbiddenWords(Rule, frozen=True):
    forbidden_words: Phrases

    def passes(self, answer: str) -> bool:
        words = "|".join(map(re.escape, self.forbidden_words))
        return re.search(rf"(?<!\w)(?:{words})(?!\w)", answer, re.IGNORECASE) is None


class EndsWith(Rule, frozen=True):
    end_phrase: Phrase

    def passes(self, answer: str) -> bool:
        return answer.strip().strip('"').lower().endswith(self.end_phrase.strip().lower())


RULES: dict[str, type[Rule]] = {
    "keywords:existence": KeywordsExist,
    "keywords:forbidden_words": ForbiddenWords,
    "length_constraints:number_words": NumberWords,
    "punctuation:no_comma": NoComma,
    "startend:end_checker": EndsWith,
}


class Check(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    args: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self.rule()

    def rule(self) -> Rule:
        if self.id not in RULES:
            raise ValueError(f"unknown check {self.id!r}; {suggest(self.id, RULES)}")
        # Copies of IFEval pad each row with every other check's arguments, set to null.
        given = {name: value for name, value in self.args.items() if value is not None}
        try:
            return msgspec.convert(given, RULES[self.id], strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"bad args for check {self.id}: {error}") from None

"""What every check has in common."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=100_000)]
Positive = Annotated[int, Meta(ge=1, le=100_000)]
Phrase = Annotated[str, Meta(pattern=r"\S")]
Phrases = Annotated[list[Phrase], Meta(min_length=1)]
Relation = Literal["less than", "at least"]

# Stand-ins for prose in a sketch: common letters, but no word that a check would name.
SOME_WORD = "etaoins "
SOME_SENTENCE = "Etaoins hrdlu etaoins hrdlu. "


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """A check's arguments, as fields, with the test that they configure."""

    def passes(self, answer: str) -> bool:
        raise NotImplementedError

    def demand(self) -> str:
        """One sentence that asks for what `passes` tests."""
        raise NotImplementedError

    def sketch(self) -> str:
        """About the least text that the rule forces into an answer."""
        return ""

    def terms(self) -> list[str]:
        """The words and phrases that the rule names, whether to ask for them or to limit them."""
        return []

    @property
    def is_ceiling(self) -> bool:
        """Whether more text can only make an answer fail."""
        return False


class Counted(Rule, frozen=True):
    """A rule that bounds how often something occurs, from one side."""

    def bound(self) -> tuple[Relation, int]:
        raise NotImplementedError

    def count(self, answer: str) -> int:
        raise NotImplementedError

    def unit(self) -> str:
        """A text that counts once."""
        raise NotImplementedError

    @property
    def is_ceiling(self) -> bool:
        return self.bound()[0] == "less than"

    def passes(self, answer: str) -> bool:
        return (self.count(answer) < self.bound()[1]) == self.is_ceiling

    def sketch(self) -> str:
        return "" if self.is_ceiling else self.unit() * self.bound()[1]

    def amount(self, noun: str) -> str:
        return f"{'fewer than' if self.is_ceiling else 'at least'} {several(self.bound()[1], noun)}"


def several(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def quoted(phrases: Iterable[str], conjunction: str) -> str:
    *others, last = (f'"{phrase}"' for phrase in phrases)
    return f"{', '.join(others)} {conjunction} {last}" if others else last

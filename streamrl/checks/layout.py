"""Checks on an answer's parts and how they are marked."""

import json
import re
from typing import Annotated, Literal

from msgspec import Meta

from streamrl.checks.rule import SOME_SENTENCE, SOME_WORD, Count, Phrase, Positive, Rule, quoted, several
from streamrl.checks.text import parse_json, parts_between, words

FIXED_ANSWERS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")


class Paragraphs(Rule, frozen=True):
    num_paragraphs: Positive

    def passes(self, answer: str) -> bool:
        return len(parts_between(answer, "***")) == self.num_paragraphs

    def demand(self) -> str:
        return f"Write exactly {several(self.num_paragraphs, 'paragraph')}, with a line of *** between paragraphs."

    def sketch(self) -> str:
        return SOME_SENTENCE * self.num_paragraphs


class ParagraphOpening(Rule, frozen=True):
    num_paragraphs: Positive
    nth_paragraph: Positive
    first_word: Phrase

    def __post_init__(self) -> None:
        if self.nth_paragraph > self.num_paragraphs:
            raise ValueError("nth_paragraph is above num_paragraphs")
        if re.search(r"[\s.,?!'\"]", self.first_word):
            raise ValueError("first_word must be one word, without punctuation")

    def passes(self, answer: str) -> bool:
        paragraphs = [paragraph.strip() for paragraph in answer.split("\n\n")]
        if sum(map(bool, paragraphs)) != self.num_paragraphs:
            return False
        opening = paragraphs[self.nth_paragraph - 1].lstrip("'").lstrip('"')
        return re.split(r"[\s.,?!'\"]", opening, maxsplit=1)[0].lower() == self.first_word.lower()

    def demand(self) -> str:
        return (
            f"Write exactly {several(self.num_paragraphs, 'paragraph')}, with one blank line between paragraphs, "
            f'and open paragraph {self.nth_paragraph} with the word "{self.first_word}".'
        )

    def sketch(self) -> str:
        return f"{self.first_word} {SOME_SENTENCE * self.num_paragraphs}"

    def terms(self) -> list[str]:
        return [self.first_word]


class Bullets(Rule, frozen=True):
    num_bullets: Count

    def passes(self, answer: str) -> bool:
        return len(re.findall(r"^[^\S\n]*+(?:\*[^*]|-)", answer, re.MULTILINE)) == self.num_bullets

    def demand(self) -> str:
        return f'Give exactly {several(self.num_bullets, "bullet point")}, each on a line that starts with "* ".'

    def sketch(self) -> str:
        return f"\n* {SOME_SENTENCE}" * self.num_bullets


class Sections(Rule, frozen=True):
    section_spliter: Phrase
    num_sections: Count

    def passes(self, answer: str) -> bool:
        return len(re.findall(rf"{re.escape(self.section_spliter.strip())}\s?\d+", answer)) >= self.num_sections

    def demand(self) -> str:
        word = self.section_spliter.strip()
        return f'Write at least {several(self.num_sections, "section")}, headed "{word} 1", "{word} 2" and so on.'

    def sketch(self) -> str:
        return f"{self.section_spliter} 1 {SOME_SENTENCE}" * self.num_sections

    def terms(self) -> list[str]:
        return [self.section_spliter]


class Highlights(Rule, frozen=True):
    num_highlights: Count

    def passes(self, answer: str) -> bool:
        spans = re.findall(r"\*([^\n*]*)\*", answer) + re.findall(r"\*\*([^\n*]*)\*\*", answer)
        return sum(bool(span.strip()) for span in spans) >= self.num_highlights

    def demand(self) -> str:
        return f"Emphasise at least {several(self.num_highlights, 'phrase')} with asterisks, *like this*."

    def sketch(self) -> str:
        return f"*{SOME_WORD}* " * self.num_highlights


class Placeholders(Rule, frozen=True):
    num_placeholders: Count

    def passes(self, answer: str) -> bool:
        return len(re.findall(r"\[[^\[\]\n]*\]", answer)) >= self.num_placeholders

    def demand(self) -> str:
        return f"Leave at least {several(self.num_placeholders, 'placeholder')} in square brackets, [like this]."

    def sketch(self) -> str:
        return f"[{SOME_WORD}] " * self.num_placeholders


class Title(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        titles = (line.partition("<<")[2].rpartition(">>")[0] for line in answer.split("\n"))
        return any(title.lstrip("<").rstrip(">").strip() for title in titles)

    def demand(self) -> str:
        return "Give your answer a title between double angle brackets, <<like this>>."

    def sketch(self) -> str:
        return f"<<{SOME_WORD}>>"


class Postscript(Rule, frozen=True):
    postscript_marker: Phrase

    def passes(self, answer: str) -> bool:
        marker = re.escape(self.postscript_marker.strip().lower())
        return re.search(marker.replace(r"\.", r"\.\s?"), answer.lower()) is not None

    def demand(self) -> str:
        return f'Add a postscript that opens with "{self.postscript_marker}".'

    def sketch(self) -> str:
        return f"{self.postscript_marker} {SOME_SENTENCE}"

    def terms(self) -> list[str]:
        return [self.postscript_marker]


class TwoResponses(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        parts = parts_between(answer, "******")
        return len(parts) == 2 and parts[0] != parts[1]

    def demand(self) -> str:
        return "Give two different answers, with a line of six asterisks (******) between them."

    def sketch(self) -> str:
        return f"{SOME_SENTENCE} ****** {SOME_SENTENCE}"


class RepeatsPrompt(Rule, frozen=True):
    prompt_to_repeat: Phrase

    def passes(self, answer: str) -> bool:
        return answer.strip().lower().startswith(self.prompt_to_repeat.strip().lower())

    def demand(self) -> str:
        return f'Open with these exact words, without the outer quotation marks: "{self.prompt_to_repeat.strip()}"'

    def sketch(self) -> str:
        return f"{self.prompt_to_repeat} {SOME_SENTENCE}"

    def terms(self) -> list[str]:
        return [self.prompt_to_repeat]


class EndsWith(Rule, frozen=True):
    end_phrase: Phrase

    def passes(self, answer: str) -> bool:
        return answer.strip().strip('"').lower().endswith(self.end_phrase.strip().lower())

    def demand(self) -> str:
        return f'Make "{self.end_phrase.strip()}" the very end of your answer, with nothing after it.'

    def sketch(self) -> str:
        return f"{SOME_SENTENCE}{self.end_phrase}"

    def terms(self) -> list[str]:
        return [self.end_phrase]


class EdgeWords(Rule, frozen=True):
    """The answer's first or last words, whatever their case and punctuation."""

    side: Literal["start", "end"]
    phrase: Annotated[str, Meta(pattern=r"\w")]

    def passes(self, answer: str) -> bool:
        found, wanted = f" {words(answer)} ", f" {words(self.phrase)} "
        return found.startswith(wanted) if self.side == "start" else found.endswith(wanted)

    def demand(self) -> str:
        return f'{self.side.title()} with the words "{self.phrase}".'

    def sketch(self) -> str:
        return f"{self.phrase} {SOME_WORD}"

    def terms(self) -> list[str]:
        return [self.phrase]


class Quoted(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        text = answer.strip()
        return len(text) > 1 and text[0] == text[-1] == '"'

    def demand(self) -> str:
        return 'Begin and end your answer with a straight double quotation mark (").'

    def sketch(self) -> str:
        return '""'


class FixedAnswer(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        return any(sentence in answer for sentence in FIXED_ANSWERS)

    def demand(self) -> str:
        return f"State your verdict as {quoted(FIXED_ANSWERS, 'or')}, letter for letter."


class Json(Rule, frozen=True):
    def passes(self, answer: str) -> bool:
        try:
            parse_json(answer)
        except ValueError:
            return False
        return True

    def demand(self) -> str:
        return "Reply with valid JSON and nothing else."


class JsonValue(Rule, frozen=True):
    path: list[str]
    value: str | bool | int | float

    def passes(self, answer: str) -> bool:
        try:
            found = parse_json(answer)
            for key in self.path:
                found = found[key]
        except (ValueError, KeyError, TypeError):
            return False
        # In Python, True equals 1.
        return bool(found == self.value) and isinstance(found, bool) == isinstance(self.value, bool)

    def demand(self) -> str:
        place = "".join(f"[{json.dumps(key)}]" for key in self.path) or "the top level"
        return f"Reply with JSON alone, with {json.dumps(self.value)} at {place}."

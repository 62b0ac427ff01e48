"""The checks by id, and a check as a data row names it."""

from typing import Any

import msgspec

from streamrl.checks import layout, wording
from streamrl.checks.rule import Rule
from streamrl.errors import suggest

IFEVAL_RULES: dict[str, type[Rule]] = {
    "change_case:capital_word_frequency": wording.CapitalWords,
    "change_case:english_capital": wording.AllCapitals,
    "change_case:english_lowercase": wording.AllLowercase,
    "combination:repeat_prompt": layout.RepeatsPrompt,
    "combination:two_responses": layout.TwoResponses,
    "detectable_content:number_placeholders": layout.Placeholders,
    "detectable_content:postscript": layout.Postscript,
    "detectable_format:constrained_response": layout.FixedAnswer,
    "detectable_format:json_format": layout.Json,
    "detectable_format:multiple_sections": layout.Sections,
    "detectable_format:number_bullet_lists": layout.Bullets,
    "detectable_format:number_highlighted_sections": layout.Highlights,
    "detectable_format:title": layout.Title,
    "keywords:existence": wording.KeywordsExist,
    "keywords:forbidden_words": wording.ForbiddenWords,
    "keywords:frequency": wording.KeywordFrequency,
    "keywords:letter_frequency": wording.LetterFrequency,
    "language:response_language": wording.Language,
    "length_constraints:nth_paragraph_first_word": layout.ParagraphOpening,
    "length_constraints:number_paragraphs": layout.Paragraphs,
    "length_constraints:number_sentences": wording.NumberSentences,
    "length_constraints:number_words": wording.NumberWords,
    "punctuation:no_comma": wording.NoComma,
    "startend:end_checker": layout.EndsWith,
    "startend:quotation": layout.Quoted,
}
RULES: dict[str, type[Rule]] = {
    **IFEVAL_RULES,
    "json:value": layout.JsonValue,
    "length:range": wording.Length,
    "startend:words": layout.EdgeWords,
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

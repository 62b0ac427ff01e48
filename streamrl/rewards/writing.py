"""Having a model write criteria."""

import json
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from streamrl.checks.layout import Bullets
from streamrl.checks.phrases import check_for, numbers_in
from streamrl.checks.text import words
from streamrl.checks.wording import ForbiddenWords, Length, NoComma
from streamrl.config import Config
from streamrl.engines.base import Advisor, JsonSchema, ask
from streamrl.errors import BadReplyError
from streamrl.prompts import Conversation, as_text
from streamrl.rewards.rubrics import Criterion, Rubric, validate_rubric
from streamrl.templating import PromptTemplate

Schema = dict[str, Any]

MAX_CRITERION_CHARS = 500
LIGHTEST, HEAVIEST = 10, 100
SENTENCE_ENDS = ".?!\u3002\uff1f\uff01"
_FORBIDS = re.compile(r"\b(?:no|not|never|without|avoid|exclud|forbid|refrain|omit)|n['\u2019]t\b")


class WrittenCriterion(msgspec.Struct):
    """Has no `check`: a check is only ever found from the criterion's own words."""

    criterion: str
    weight: int


class _RubricReply(msgspec.Struct):
    criteria: list[WrittenCriterion]


def object_schema(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def sentence_schema(opening: str, end: str) -> Schema:
    """One sentence, so that a small model cannot ramble. A dot may stand inside a word, as in 3.5 or main.py."""
    return {"type": "string", "pattern": rf'^{opening} [A-Za-z0-9]([^"\\\n.?]|\.[a-z0-9]){{4,300}}{end}$'}


def criteria_schema(most: int) -> Schema:
    question = {"type": "string", "pattern": rf"^Does the response [^\n?]{{4,{MAX_CRITERION_CHARS}}}\?$"}
    return _weighted_schema(question, most)


def rubric_schema(most: int) -> Schema:
    """A criterion is any sentence on one line, so that a fitted writer can word it as its examples did."""
    line = {"type": "string", "pattern": rf"^[^\n]{{1,{MAX_CRITERION_CHARS}}}[{SENTENCE_ENDS}]$"}
    return object_schema(criteria=_weighted_schema(line, most))


def _weighted_schema(text: Schema, most: int) -> Schema:
    criterion = object_schema(criterion=text, weight={"type": "integer", "minimum": LIGHTEST, "maximum": HEAVIEST})
    return {"type": "array", "items": criterion, "minItems": 1, "maxItems": most}


def accept_criteria(written: list[WrittenCriterion], most: int) -> Rubric:
    """Validate what a model wrote, since not every engine enforces a schema. Repeats count once."""
    distinct = {each.criterion.strip().casefold(): each for each in written}.values()
    if len(distinct) > most or any(each.weight > 100 for each in distinct):
        raise ValueError(f"there may be {most} criteria at most, with weights up to 100")
    rubric = tuple(Criterion(each.criterion.strip(), float(each.weight)) for each in distinct)
    validate_rubric(rubric)
    return rubric


def with_checks(rubric: Rubric, messages: Conversation) -> Rubric:
    """Code takes over each criterion that asks only for something countable. A limit that nobody set is dropped."""
    checked = [replace(each, check=check_for(each.criterion)) for each in rubric]
    kept = tuple(each for each in checked if not _is_invented(each, as_text(messages)))
    if not any(each.weight for each in kept):
        raise ValueError("its criteria set limits that the prompt does not")
    return kept


def _is_invented(criterion: Criterion, prompt: str) -> bool:
    said, numbers = prompt.casefold(), numbers_in(criterion.criterion)
    match rule := criterion.check.rule() if criterion.check else None:
        case None:
            return False
        case Length(unit="words") if rule.least == rule.most and "exact" not in said:
            return True
        case Length() | Bullets():
            # Nearly every prompt holds "a" or "one", so that number counts only beside its unit.
            unit = rule.unit[:-1] if isinstance(rule, Length) else "bullet"
            return unit not in said if numbers == {1} else not numbers <= numbers_in(prompt) | {1}
        case NoComma():
            return "comma" not in said
        case ForbiddenWords(forbidden_words=forbidden):
            return not (_FORBIDS.search(said) and all(word.casefold() in said for word in forbidden))
        case _:
            return not all(words(term) in words(prompt) for term in rule.terms())


def rubric_request(template: PromptTemplate, messages: Conversation, config: Config) -> Conversation:
    most, implicit = config.writer.max_criteria, config.judge.paper_reward
    return template.fill(prompt=as_text(messages), max_criteria=most, implicit=implicit)


def rubric_reply(rubric: Rubric, most: int) -> str:
    """What a writer says to give this rubric. Weights on another scale are brought to its own."""
    counted = [each for each in rubric if each.weight]
    lines, weights = [" ".join(each.criterion.split()) for each in counted], [each.weight for each in counted]
    if len(lines) > most or max(map(len, lines)) > MAX_CRITERION_CHARS:
        raise ValueError(f"a writer gives {most} criteria at most, of up to {MAX_CRITERION_CHARS} characters each")
    lines = [line if line[1:].endswith(tuple(SENTENCE_ENDS)) else f"{line}." for line in lines]
    if not all(LIGHTEST <= weight <= HEAVIEST for weight in weights):
        weights = [max(LIGHTEST, weight / max(weights) * HEAVIEST) for weight in weights]
    criteria = [{"criterion": line, "weight": round(weight)} for line, weight in zip(lines, weights, strict=True)]
    return json.dumps({"criteria": criteria}, ensure_ascii=False)


async def write_rubric(
    advisor: Advisor, config: Config, template: PromptTemplate, messages: Conversation, seed: int
) -> Rubric:
    most = config.writer.max_criteria

    def parse(reply: str) -> Rubric:
        try:
            rubric = accept_criteria(msgspec.json.decode(reply, type=_RubricReply).criteria, most)
            return rubric if config.judge.paper_reward else with_checks(rubric, messages)
        except ValueError as error:
            raise BadReplyError(f"the rubric is not valid: {error}") from None

    request = rubric_request(template, messages, config)
    return await ask(advisor, config.writer, request, JsonSchema(rubric_schema(most)), parse, seed)

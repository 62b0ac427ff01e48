"""Having a model write criteria."""

import json
from typing import Any

import msgspec

from streamrl.config import WriterConfig
from streamrl.engines.base import Advisor, JsonSchema, ask
from streamrl.errors import BadReplyError
from streamrl.prompts import Conversation, as_text
from streamrl.rubrics import Criterion, Rubric, validate_rubric
from streamrl.templating import PromptTemplate

Schema = dict[str, Any]

MAX_CRITERION_CHARS = 500
LIGHTEST, HEAVIEST = 10, 100
SENTENCE_ENDS = ".?!\u3002\uff1f\uff01"


class WrittenCriterion(msgspec.Struct):
    """Has no `check`: a model's reply never chooses what code runs."""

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
    return _weighted_schema(sentence_schema("Does the response", r"\?"), most)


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


def rubric_request(template: PromptTemplate, messages: Conversation, most: int) -> Conversation:
    return template.fill(prompt=as_text(messages), max_criteria=most)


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
    advisor: Advisor, config: WriterConfig, template: PromptTemplate, messages: Conversation, seed: int
) -> Rubric:
    def parse(reply: str) -> Rubric:
        try:
            return accept_criteria(msgspec.json.decode(reply, type=_RubricReply).criteria, config.max_criteria)
        except ValueError as error:
            raise BadReplyError(f"the rubric is not valid: {error}") from None

    request = rubric_request(template, messages, config.max_criteria)
    return await ask(advisor, config, request, JsonSchema(rubric_schema(config.max_criteria)), parse, seed)

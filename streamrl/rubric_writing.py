"""Having the tutor model write criteria."""

from typing import Any

import msgspec

from streamrl.config import TutorConfig
from streamrl.engines.base import Advisor, JsonSchema, ask
from streamrl.errors import BadReplyError
from streamrl.prompts import Conversation, as_text
from streamrl.rubrics import Criterion, Rubric, validate_rubric
from streamrl.templating import PromptTemplate

Schema = dict[str, Any]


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
    question = sentence_schema("Does the response", r"\?")
    criterion = object_schema(criterion=question, weight={"type": "integer", "minimum": 10, "maximum": 100})
    return {"type": "array", "items": criterion, "minItems": 1, "maxItems": most}


def accept_criteria(written: list[WrittenCriterion], most: int) -> Rubric:
    """Validate what a model wrote, since not every engine enforces a schema. Repeats count once."""
    distinct = {each.criterion.strip().casefold(): each for each in written}.values()
    if len(distinct) > most or any(each.weight > 100 for each in distinct):
        raise ValueError(f"there may be {most} criteria at most, with weights up to 100")
    rubric = tuple(Criterion(each.criterion.strip(), float(each.weight)) for each in distinct)
    validate_rubric(rubric)
    return rubric


async def write_rubric(
    advisor: Advisor, config: TutorConfig, template: PromptTemplate, messages: Conversation, seed: int
) -> Rubric:
    def parse(reply: str) -> Rubric:
        try:
            return accept_criteria(msgspec.json.decode(reply, type=_RubricReply).criteria, config.max_criteria)
        except ValueError as error:
            raise BadReplyError(f"the rubric is not valid: {error}") from None

    request = template.fill(prompt=as_text(messages), max_criteria=config.max_criteria)
    form = JsonSchema(object_schema(criteria=criteria_schema(config.max_criteria)))
    return await ask(advisor, config, request, form, parse, seed)

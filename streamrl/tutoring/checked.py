"""The `append_checked` edit. The model chooses a check and its arguments, which are data: none of its text is run."""

from functools import cache
from typing import Any

import msgspec

from streamrl.checks import IFEVAL_RULES, RULES, Check
from streamrl.prompts import Revision
from streamrl.rewards.rubrics import Criterion
from streamrl.rewards.writing import Schema, object_schema
from streamrl.tutoring.edits import Brief, Task, Written

# These would replace the task, or need more than a model can be trusted to supply.
NOT_OFFERED = (
    "combination:repeat_prompt",
    "detectable_format:constrained_response",
    "language:response_language",
)
OFFERED = [name for name in IFEVAL_RULES if name not in NOT_OFFERED]


def append_checked(brief: Brief) -> Task:
    def read(written: Written) -> Revision:
        check, weight = msgspec.convert(written.get("check"), Check), msgspec.convert(written.get("weight"), int)
        if check.id not in OFFERED or not 0 < weight <= 100:
            raise ValueError("the check is not on the list, or its weight is not from 1 to 100")
        demand = check.rule().demand()
        return brief.revision.append(demand, brief.scaled((Criterion(demand, float(weight), check),)))

    choices = [
        object_schema(id={"type": "string", "enum": [name]}, args=object_schema(**_arguments(name))) for name in OFFERED
    ]
    fields: dict[str, Schema] = {
        "check": {"anyOf": choices},
        "weight": {"type": "integer", "minimum": 10, "maximum": 100},
    }
    menu = "\n".join(f"- {name} ({', '.join(_arguments(name)) or 'no arguments'})" for name in OFFERED)
    return Task(fields, read, {"checks": menu})


@cache
def _arguments(name: str) -> dict[str, Schema]:
    fields = msgspec.structs.fields(RULES[name])
    return {each.name: _bounded(each.name, msgspec.json.schema(each.type)) for each in fields}


def _bounded(name: str, schema: dict[str, Any]) -> Schema:
    """Short values, so that a small model cannot ramble."""
    if "enum" in schema:
        return {"type": "string", "enum": schema["enum"]}
    if schema["type"] == "array":
        return {"type": "array", "items": _bounded(name, schema["items"]), "minItems": 1, "maxItems": 3}
    if schema["type"] == "integer":
        return {"type": "integer", "minimum": 1, "maximum": 500 if name == "num_words" else 20}
    return {"type": "string", "pattern": "^[a-z]$" if name == "letter" else "^[A-Za-z][A-Za-z .]{0,38}[A-Za-z.]$"}

"""How to change a prompt: for each edit, what the tutor model is asked to write, and the revision that it makes."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from streamrl.prompts import Revision
from streamrl.rubric_writing import Schema, WrittenCriterion, accept_criteria, criteria_schema, sentence_schema
from streamrl.rubrics import Rubric

CRITERIA_PER_CONSTRAINT = 2
# Opening with one of these steers a small model from commenting on the pair to giving an instruction.
DEMANDS = (
    "describe",
    "do not",
    "end",
    "explain",
    "give",
    "include",
    "keep",
    "mention",
    "start",
    "use",
    "write",
    "check",
    "handle",
    "justify",
    "state",
)
OPERATORS = ("constrain", "deepen", "specify", "reason", "broaden")

Written = dict[str, Any]


@dataclass(frozen=True)
class Task:
    fields: dict[str, Schema]
    read: Callable[[Written], Revision]
    """Raises ValueError, since not every engine enforces a schema."""
    values: dict[str, str] = field(default_factory=dict)
    """For the edit's template."""


def words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def append(revision: Revision, seed: int) -> Task:
    return _constraint(revision.append)


def reset(revision: Revision, seed: int) -> Task:
    return _constraint(revision.reset)


def add_criteria(revision: Revision, seed: int) -> Task:
    return Task(
        {"criteria": criteria_schema(CRITERIA_PER_CONSTRAINT)},
        lambda written: revision.append("", _criteria(written)),
        {"rubric": "\n".join(f"- {each.criterion}" for each in revision.rubric)},
    )


def rewrite(revision: Revision, seed: int) -> Task:
    def read(written: Written) -> Revision:
        request = _text(written, "prompt")
        if words(request) == words(revision.messages[-1].content):
            raise ValueError("the prompt is unchanged")
        return revision.rewrite(request)

    return Task({"prompt": {"type": "string"}}, read)


def evolve(revision: Revision, seed: int) -> Task:
    task = rewrite(revision, seed)
    return Task(task.fields, task.read, {"operator": random.Random(seed).choice(OPERATORS)})


def _constraint(apply: Callable[[str, Rubric], Revision]) -> Task:
    fields = {
        "constraint": sentence_schema(f"Also, ({'|'.join(DEMANDS)})", r"\."),
        "criteria": criteria_schema(CRITERIA_PER_CONSTRAINT),
    }
    return Task(
        fields, lambda written: apply(_text(written, "constraint"), _criteria(written)), {"demands": ", ".join(DEMANDS)}
    )


def _text(written: Written, name: str) -> str:
    if not isinstance(text := written.get(name), str) or not words(text):
        raise ValueError(f"it has no {name}")
    return text


def _criteria(written: Written) -> Rubric:
    return accept_criteria(msgspec.convert(written.get("criteria"), list[WrittenCriterion]), CRITERIA_PER_CONSTRAINT)

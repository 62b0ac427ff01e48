"""How to change a prompt: for each edit, what the tutor model is asked to write, and the revision that it makes."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import msgspec

from streamrl.checks.phrases import check_for
from streamrl.checks.text import words
from streamrl.prompts import Revision
from streamrl.rewards.rubrics import Criterion, Rubric, on_scale_of
from streamrl.rewards.writing import (
    SENTENCE_ENDS,
    Schema,
    WrittenCriterion,
    accept_criteria,
    criteria_schema,
    sentence_schema,
    with_checks,
)

CRITERIA_PER_CONSTRAINT = 2
MAX_CONSTRAINT_CHARS = 400
# Left to itself, a tutor asks for a word count nearly every time. So each edit is given one of these at random.
AIMS = ("content", "reason", "situation", "style", "wording")
# Opening with one of these steers a tiny model from commenting on the pair to giving an instruction.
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
    values: dict[str, str | bool] = field(default_factory=dict)
    """For the edit's template."""


@dataclass(frozen=True)
class Brief:
    """What shapes an edit's task."""

    revision: Revision
    seed: int
    paper_reward: bool
    fixed_opening: bool
    """Whether the edit's template lists `demands`, to which a constraint is then held."""

    def scaled(self, written: Rubric) -> Rubric:
        return written if self.paper_reward else on_scale_of(self.revision.base_rubric, written)


def append(brief: Brief) -> Task:
    return _constraint(brief, brief.revision.append)


def reset(brief: Brief) -> Task:
    return _constraint(brief, brief.revision.reset)


def add_criteria(brief: Brief) -> Task:
    return Task(
        {"criteria": criteria_schema(CRITERIA_PER_CONSTRAINT)},
        lambda written: brief.revision.append("", _criteria(brief, written)),
        {"rubric": "\n".join(f"- {each.criterion}" for each in brief.revision.rubric)},
    )


def rewrite(brief: Brief) -> Task:
    def read(written: Written) -> Revision:
        request = _text(written, "prompt")
        if words(request) == words(brief.revision.messages[-1].content):
            raise ValueError("the prompt is unchanged")
        return brief.revision.rewrite(request)

    return Task({"prompt": {"type": "string"}}, read)


def evolve(brief: Brief) -> Task:
    task = rewrite(brief)
    return Task(task.fields, task.read, {"operator": random.Random(brief.seed).choice(OPERATORS)})


def _constraint(brief: Brief, apply: Callable[[str, Rubric], Revision]) -> Task:
    # Room past the limit shows a sentence that the form would otherwise cut short.
    free = {"type": "string", "maxLength": MAX_CONSTRAINT_CHARS + 10}
    fields = {"constraint": sentence_schema(f"Also, ({'|'.join(DEMANDS)})", r"\.") if brief.fixed_opening else free}
    if brief.paper_reward:
        fields["criteria"] = criteria_schema(CRITERIA_PER_CONSTRAINT)

    def read(written: Written) -> Revision:
        text = _as_sentence(_text(written, "constraint"))
        return apply(text, _criteria(brief, written) if brief.paper_reward else (_criterion_for(text, brief.revision),))

    return Task(fields, read, {"demands": ", ".join(DEMANDS), "criteria": brief.paper_reward})


def _as_sentence(text: str) -> str:
    text = " ".join(text.split())
    if len(text) > MAX_CONSTRAINT_CHARS:
        raise ValueError(f"the constraint has over {MAX_CONSTRAINT_CHARS} characters")
    return text[0].upper() + text[1:] + ("" if text.rstrip("\"'\u201d").endswith(tuple(SENTENCE_ENDS)) else ".")


def _criterion_for(constraint: str, revision: Revision) -> Criterion:
    """The constraint's own words, so that the policy is scored on exactly what it was asked."""
    weight = fmean(each.weight for each in revision.base_rubric if each.weight)
    return Criterion(
        f'Does the response follow the instruction "{constraint.rstrip(".")}"?', weight, check_for(constraint)
    )


def _text(written: Written, name: str) -> str:
    if not isinstance(text := written.get(name), str) or not words(text):
        raise ValueError(f"it has no {name}")
    return text


def _criteria(brief: Brief, written: Written) -> Rubric:
    criteria = msgspec.convert(written.get("criteria"), list[WrittenCriterion])
    rubric = accept_criteria(criteria, CRITERIA_PER_CONSTRAINT)
    return brief.scaled(rubric if brief.paper_reward else with_checks(rubric, brief.revision.messages))

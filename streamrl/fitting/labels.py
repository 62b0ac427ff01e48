"""Labelled verdicts: reading them, and turning them into prompts whose reward is agreement with the labels."""

import json
from typing import Any

import msgspec

from streamrl.checks import Check
from streamrl.data.forms import to_prompt
from streamrl.data.rows import Row, by_name, place, read_rows, unit
from streamrl.errors import FatalError
from streamrl.prompts import Conversation, Prompt
from streamrl.rewards.rubrics import Criterion
from streamrl.rewards.verifier import CRITERIA_A_CALL, verifier_request
from streamrl.templating import PromptTemplate
from streamrl.thinking import strip_thinking

MEANINGS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
LABEL_FORM = 'a label is as in {"criterion": "Is it short?", "reason": "It has four words.", "met": "yes"}'


class Label(msgspec.Struct, frozen=True):
    criterion: str
    reason: str
    met: bool


class Labelled(msgspec.Struct, frozen=True):
    """One call of a verifier, and what it should say. `id` is its place in the file."""

    id: str
    messages: Conversation
    response: str
    labels: tuple[Label, ...]

    @property
    def criteria(self) -> list[str]:
        return [label.criterion for label in self.labels]

    def request(self, template: PromptTemplate) -> Conversation:
        return verifier_request(template, self.messages, self.response, self.criteria)

    def agreement_prompt(self, template: PromptTemplate) -> Prompt:
        rubric = []
        for number, label in enumerate(self.labels, 1):
            check = Check("json:value", {"path": [str(number), "met"], "value": "yes" if label.met else "no"})
            rubric.append(Criterion(f"Agrees with label {number}", 100, check))
        return Prompt(self.id, self.request(template), tuple(rubric))


def read_labelled(source: str) -> list[Labelled]:
    """A row with more labels than a verifier takes at once is divided, as a run divides a rubric."""
    calls, word = [], unit(source)
    for number, row in read_rows(source):
        try:
            messages, response, labels = _parse(row)
        except ValueError as error:
            raise FatalError(f"{place(source, number)}: {error}") from None
        for start in range(0, len(labels), CRITERIA_A_CALL):
            name = f"{word} {number}" + (f", from label {start + 1}" if start else "")
            calls.append(Labelled(name, messages, response, labels[start : start + CRITERIA_A_CALL]))
    if len({label.met for call in calls for label in call.labels}) < 2:
        raise FatalError(f"{source} needs labels of both kinds, met and not met")
    return calls


def _parse(raw: Row) -> tuple[Conversation, str, tuple[Label, ...]]:
    row = by_name(raw)
    response, labels = row.get("response"), row.get("labels")
    if not isinstance(response, str):
        raise ValueError("a row needs the response that was labelled, as text")
    try:
        # A cell of a table holds a list as JSON.
        labels = json.loads(labels) if isinstance(labels, str) else labels
    except (ValueError, RecursionError):
        labels = None
    if not isinstance(labels, list) or not labels:
        raise ValueError(f"labels must be a list that is not empty; {LABEL_FORM}")
    parsed = to_prompt(row).messages, strip_thinking(response), tuple(map(_label, labels, range(1, len(labels) + 1)))
    try:
        msgspec.json.encode(parsed)
    except UnicodeEncodeError:
        raise ValueError("the text has a lone surrogate, which is half of a character") from None
    return parsed


def _label(given: Any, number: int) -> Label:
    fields = by_name(given) if isinstance(given, dict) else {}
    for name in ("criterion", "reason"):
        if not isinstance(fields.get(name), str) or not fields[name].strip():
            raise ValueError(f"label {number} has no {name}; {LABEL_FORM}")
    met = MEANINGS.get(str(fields.get("met")).strip().lower().removesuffix(".0"))
    if met is None:
        raise ValueError(f"label {number}'s met must be yes or no, not {fields.get('met')!r:.60}")
    return Label(fields["criterion"], fields["reason"].strip(), met)

"""Prompts, and the revisions that a tutor makes of them."""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec.structs import replace

from streamrl.rewards.rubrics import Criterion, Rubric


class Turn(msgspec.Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str


Conversation = tuple[Turn, ...]
Split = Literal["train", "heldout"]


class Prompt(msgspec.Struct, frozen=True):
    """A prompt as the user supplied it."""

    id: str
    messages: Conversation
    rubric: Rubric | None


class Constraint(msgspec.Struct, frozen=True):
    """What one revision added: a sentence, which may be empty, and some criteria."""

    revision: int
    text: str
    criteria: int


class Revision(msgspec.Struct, frozen=True):
    """One whole state of a prompt. Number 0 is the seed, and each method gives the next."""

    prompt_id: str
    number: int
    messages: Conversation
    rubric: Rubric
    edit: str = "seed"
    constraint: str | None = None
    """The one that this revision added or retired."""
    constraints: tuple[Constraint, ...] = ()
    """Those in force. Their texts end the last turn, and their criteria the rubric, in this order."""
    reason: str | None = None

    @property
    def base_rubric(self) -> Rubric:
        return self.rubric[: len(self.rubric) - sum(each.criteria for each in self.constraints)]

    def criteria_of(self, constraint: Constraint) -> Rubric:
        end = len(self.rubric) - sum(each.criteria for each in self.constraints if each.revision > constraint.revision)
        return self.rubric[end - constraint.criteria : end]

    def append(self, text: str, criteria: Iterable[Criterion]) -> "Revision":
        """Add a constraint. With an empty text, only the rubric grows."""
        return self._next("append" if text.strip() else "rubric", self.constraints, (text.strip(), tuple(criteria)))

    def reset(self, text: str, criteria: Iterable[Criterion]) -> "Revision":
        """Put one constraint in the place of all earlier ones."""
        return self._next("reset", (), (text.strip(), tuple(criteria)))

    def retire(self, constraint: Constraint, reason: str) -> "Revision":
        kept = tuple(each for each in self.constraints if each != constraint)
        text = constraint.text or "\n".join(each.criterion for each in self.criteria_of(constraint))
        return replace(self._next("retire", kept), constraint=text, reason=reason)

    def rewrite(self, request: str, rubric: Iterable[Criterion] = ()) -> "Revision":
        """Replace the last user turn and the rubric. Without a rubric, one is written for it."""
        messages = (*self.messages[:-1], Turn("user", request.strip()))
        return Revision(self.prompt_id, self.number + 1, messages, tuple(rubric), "rewrite")

    def _next(self, edit: str, kept: tuple[Constraint, ...], added: tuple[str, Rubric] | None = None) -> "Revision":
        request = self.messages[-1].content
        for each in reversed(self.constraints):
            request = request.removesuffix(each.text).rstrip() if each.text else request
        rubric = self.base_rubric + tuple(criterion for each in kept for criterion in self.criteria_of(each))
        text, criteria = added or ("", ())
        constraints = (*kept, Constraint(self.number + 1, text, len(criteria))) if added else kept
        for each in constraints:
            request = _join(request, each.text) if each.text else request
        messages = (*self.messages[:-1], Turn("user", request))
        return Revision(self.prompt_id, self.number + 1, messages, rubric + criteria, edit, text or None, constraints)


def _join(request: str, constraint: str) -> str:
    request = request.rstrip()
    runs_on = "\n" not in request and request.endswith(tuple(".?!)\"'\u201d\u2019"))
    return request + (" " if runs_on else "\n") + constraint


def as_text(messages: Conversation) -> str:
    return messages[0].content if len(messages) == 1 else transcript(messages)


def transcript(messages: Conversation) -> str:
    return "\n\n".join(f"[{turn.role}]\n{turn.content}" for turn in messages)

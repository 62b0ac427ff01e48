"""Prompts, and the revisions that a tutor makes of them."""

from typing import Literal

import msgspec

from streamrl.rubrics import Rubric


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


class Revision(msgspec.Struct, frozen=True):
    """One whole state of a prompt. Number 0 is the seed."""

    prompt_id: str
    number: int
    messages: Conversation
    rubric: Rubric
    edit: Literal["seed", "append"] = "seed"
    constraint: str | None = None


def as_text(messages: Conversation) -> str:
    if len(messages) == 1:
        return messages[0].content
    return "\n\n".join(f"[{turn.role}]\n{turn.content}" for turn in messages)


def append_constraint(revision: Revision, constraint: str, criteria: Rubric) -> Revision:
    *earlier, last = revision.messages
    request = last.content.rstrip()
    runs_on = "\n" not in request and request.endswith(tuple(".?!)\"'\u201d\u2019"))
    joined = Turn("user", request + (" " if runs_on else "\n") + constraint)
    return Revision(
        prompt_id=revision.prompt_id,
        number=revision.number + 1,
        messages=(*earlier, joined),
        rubric=revision.rubric + criteria,
        edit="append",
        constraint=constraint,
    )

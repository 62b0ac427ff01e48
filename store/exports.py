"""A run's prompts, as a step left them."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec
from sqlalchemy import and_

from streamrl.prompts import Conversation, Prompt, Split
from streamrl.rewards.rubrics import Rubric
from streamrl.store.database import Transaction
from streamrl.store.schema import prompt_revisions, prompts

ROWS_A_FETCH = 1000


class Edit(msgspec.Struct):
    revision: int
    edit: str
    constraint_text: str | None
    reason: str | None
    step: int
    policy_version: int | None


class Adapted(msgspec.Struct):
    prompt: Prompt
    seed: Conversation
    first_epoch: int
    constraints: list[dict[str, Any]]
    edits: list[Edit]


def adapted_prompts(tx: Transaction, split: Split, step: int | None) -> Iterator[Adapted]:
    """In the order of import, a few in memory at a time. Without a step, every revision counts."""
    tx.take_long()
    revisions = prompt_revisions.c
    joined = and_(revisions.run_id == prompts.c.run_id, revisions.prompt_id == prompts.c.prompt_id)
    if step is not None:
        joined &= revisions.step <= step
    wanted = [revisions[name] for name in ("messages", "rubric", "constraints", *Edit.__struct_fields__)]
    query = (
        tx.select(prompts, "prompt_id", "first_epoch", prompts.c.messages.label("seed"), *wanted, split=split)
        .outerjoin(prompt_revisions, joined)
        .order_by(prompts.c.position, revisions.revision)
        .execution_options(yield_per=ROWS_A_FETCH)
    )
    for prompt_id, group in groupby(tx.connection.execute(query).mappings(), lambda row: row["prompt_id"]):
        rows = list(group)
        # A prompt has no revision until it has a rubric.
        last = rows[-1]
        messages = msgspec.convert(last["messages"] or last["seed"], Conversation)
        yield Adapted(
            prompt=Prompt(prompt_id, messages, msgspec.convert(last["rubric"] or (), Rubric) or None),
            seed=msgspec.convert(last["seed"], Conversation),
            first_epoch=last["first_epoch"],
            constraints=last["constraints"] or [],
            edits=[Edit(*(row[name] for name in Edit.__struct_fields__)) for row in rows if row["revision"]],
        )

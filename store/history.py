"""Prompts, their revisions and their examinations. Rows here are only ever added."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import func

from streamrl.messages import Job
from streamrl.prompts import Conversation, Prompt, Revision, Split, as_text
from streamrl.rewards.rubrics import Rubric
from streamrl.store.database import Transaction
from streamrl.store.schema import examinations, prompt_revisions, prompts
from streamrl.tutoring import Examination, Outcome

IDS_A_QUERY = 10_000


def add_prompts(tx: Transaction, split: Split, added: Sequence[Prompt], first_epoch: int = 1) -> None:
    tx.take_long()
    common = {"split": split, "first_epoch": first_epoch}
    rows = [
        {"prompt_id": prompt.id, "position": position, "messages": prompt.messages, **common}
        for position, prompt in enumerate(added, prompt_count(tx, split))
    ]
    tx.insert(prompts, rows)
    seeds = [Revision(prompt.id, 0, prompt.messages, prompt.rubric) for prompt in added if prompt.rubric]
    tx.insert(prompt_revisions, [_revision_row(seed, 0, None) for seed in seeds])


def prompt_ids(tx: Transaction, split: Split) -> list[str]:
    return tx.values(tx.select(prompts, "prompt_id", split=split).order_by(prompts.c.position))


def prompt_count(tx: Transaction, split: Split) -> int:
    count: int = tx.value(tx.select(prompts, func.coalesce(func.max(prompts.c.position) + 1, 0), split=split))
    return count


def first_epochs(tx: Transaction) -> dict[str, int]:
    return tx.pairs(tx.select(prompts, "prompt_id", "first_epoch", split="train").order_by(prompts.c.position))


def seed_messages(tx: Transaction, prompt_id: str) -> Conversation:
    messages: Conversation = msgspec.convert(
        tx.value(tx.select(prompts, "messages", prompt_id=prompt_id)), Conversation
    )
    return messages


def add_seed(tx: Transaction, prompt_id: str, rubric: Rubric) -> None:
    add_revision(tx, Revision(prompt_id, 0, seed_messages(tx, prompt_id), rubric), 0, None)


def revision_of(tx: Transaction, job: Job) -> Revision:
    return revision_at(tx, job.prompt_id, job.revision or 0)


def revision_at(tx: Transaction, prompt_id: str, number: int) -> Revision:
    [row] = tx.rows(tx.select(prompt_revisions, prompt_id=prompt_id, revision=number))
    return msgspec.convert(row | {"number": row["revision"], "constraint": row["constraint_text"]}, Revision)


def lock_latest(tx: Transaction, prompt_id: str) -> int | None:
    """The prompt's latest revision, which nobody else can extend until this transaction ends."""
    tx.value(tx.select(prompts, "position", prompt_id=prompt_id).with_for_update(key_share=True))
    return latest_revisions(tx, [prompt_id]).get(prompt_id)


def latest_revisions(tx: Transaction, ids: Collection[str]) -> dict[str, int]:
    """A prompt has none until it has a rubric."""
    query = tx.select(prompt_revisions, "prompt_id", func.max(prompt_revisions.c.revision)).group_by("prompt_id")
    wanted = list(ids)
    latest: dict[str, int] = {}
    for start in range(0, len(wanted), IDS_A_QUERY):
        latest |= tx.pairs(query.where(prompt_revisions.c.prompt_id.in_(wanted[start : start + IDS_A_QUERY])))
    return latest


def add_examination(tx: Transaction, job: Job, examination: Examination, policy_version: int | None) -> None:
    if examination.revision and lock_latest(tx, job.prompt_id) != job.revision:
        examination = replace(examination, outcome=Outcome.REFUSED, reason="the prompt was changed meanwhile")
    row = {
        "job_key": job.key,
        "prompt_id": job.prompt_id,
        "revision": job.revision,
        "round": job.round,
        "step": job.step,
        "outcome": examination.outcome,
        "reasoning": examination.reasoning,
        "constraint_text": examination.proposal and examination.proposal.constraint,
        "reason": examination.reason,
    }
    tx.insert(examinations, [row | dict(zip(("response_a", "response_b"), examination.pair, strict=False))])
    if examination.revision:
        add_revision(tx, examination.revision, job.step, policy_version)


def add_revision(tx: Transaction, revision: Revision, step: int, policy_version: int | None) -> None:
    tx.insert(prompt_revisions, [_revision_row(revision, step, policy_version)])


def _revision_row(revision: Revision, step: int, policy_version: int | None) -> dict[str, Any]:
    return {
        "prompt_id": revision.prompt_id,
        "revision": revision.number,
        "edit": revision.edit,
        "constraint_text": revision.constraint,
        "prompt_text": as_text(revision.messages),
        "messages": revision.messages,
        "rubric": revision.rubric,
        "constraints": revision.constraints,
        "reason": revision.reason,
        "step": step,
        "policy_version": policy_version,
    }

"""What each stage produces. A result is saved in the same transaction that moves its job on."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import bindparam

from streamrl.messages import Group, Job, Purpose, ScoredGroup, Stage
from streamrl.prompts import Revision
from streamrl.rewards.groups import summarise, why_unusable
from streamrl.rewards.rubrics import Grades, Rubric
from streamrl.store import history, jobs, schema
from streamrl.store.database import Transaction
from streamrl.store.schema import responses, token_payloads
from streamrl.tutoring import Examination

_GROUP = msgspec.msgpack.Decoder(Group)


def save_rubric(tx: Transaction, job: Job, rubric: Rubric) -> None:
    if jobs.advance(tx, job, Stage.TUTOR):
        history.add_seed(tx, job.prompt_id, rubric)


def save_rollouts(tx: Transaction, job: Job, group: Group, texts: Sequence[str], answers: Sequence[str]) -> None:
    if job.purpose is Purpose.EVALUATE and job.step == 0 and group.version:
        jobs.drop(tx, job, Stage.ROLLOUT, f"it was sampled from version {group.version}")
    if not jobs.advance(tx, job, Stage.ROLLOUT, policy_version=group.version):
        return
    rows = [
        {"job_key": job.key, "response": number, "text": text, "answer": answer}
        | {"tokens": len(rollout.token_ids), "truncated": rollout.truncated}
        for number, (rollout, text, answer) in enumerate(zip(group.rollouts, texts, answers, strict=True))
    ]
    tx.insert(responses, rows)
    if job.purpose is Purpose.TRAIN:
        tx.insert(token_payloads, [{"job_key": job.key, "step": job.step, "payload": msgspec.msgpack.encode(group)}])


def answers_and_cuts(tx: Transaction, job: Job) -> tuple[list[str], list[bool]]:
    rows = tx.rows(tx.select(responses, "answer", "truncated", job_key=job.key).order_by(responses.c.response))
    return [row["answer"] for row in rows], [row["truncated"] for row in rows]


def save_grades(tx: Transaction, job: Job, revision: Revision, grades: Grades) -> None:
    if reason := why_unusable(grades, compared=job.purpose is not Purpose.EVALUATE):
        won = jobs.drop(tx, job, Stage.JUDGE, reason)
    else:
        won = jobs.advance(tx, job, Stage.JUDGE, **summarise(revision, grades, trained=job.purpose is Purpose.TRAIN))
    if not won:
        return
    rows = [
        {"job_key": job.key, "response": number, "position": position, "source": grades.sources[position]}
        | {"criterion": criterion.criterion, "weight": criterion.weight, **msgspec.structs.asdict(verdict)}
        for number, row in enumerate(grades.verdicts)
        for position, (criterion, verdict) in enumerate(zip(grades.rubric, row, strict=True))
    ]
    tx.insert(schema.verdicts, rows)
    update = responses.update().where(*tx.matching(responses, job_key=job.key, response=bindparam("number")))
    tx.connection.execute(update, [{"number": number, "reward": each} for number, each in enumerate(grades.rewards)])


def save_examination(tx: Transaction, job: Job, examination: Examination) -> None:
    if jobs.advance(tx, job, Stage.TUTOR):
        history.add_examination(
            tx, job, examination, tx.value(tx.select(schema.jobs, "policy_version", job_key=job.key))
        )


def scored_group(tx: Transaction, key: str) -> ScoredGroup:
    group = _GROUP.decode(tx.value(tx.select(token_payloads, "payload", job_key=key)))
    return ScoredGroup(group, tx.values(tx.select(responses, "reward", job_key=key).order_by(responses.c.response)))

"""What each stage produces. A result is saved in the same transaction that moves its job on."""

from collections.abc import Sequence
from statistics import fmean

import msgspec
from sqlalchemy import bindparam

from streamrl.messages import Group, Job, Purpose, ScoredGroup, Stage
from streamrl.prompts import Revision
from streamrl.rewards import mean_and_std
from streamrl.rubrics import EMPTY, PASS_MARK, Grades, Rubric, reward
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
    rubric, verdicts, rewards = grades.rubric, grades.verdicts, grades.rewards
    needed = 1 if job.purpose is Purpose.EVALUATE else 2
    # The zeros of empty answers must not pass for a working judge.
    worked = None not in rewards or any(
        text and each is not None for text, each in zip(answers_and_cuts(tx, job)[0], rewards, strict=True)
    )
    if worked and sum(each is not None for each in rewards) >= needed:
        won = jobs.advance(tx, job, Stage.JUDGE, **_summary(job, revision, grades))
    else:
        failure = next(verdict.failure for row in verdicts for verdict in row if verdict.failure)
        won = jobs.drop(tx, job, Stage.JUDGE, f"too few responses could be judged: {failure}")
    if not won:
        return
    rows = [
        {"job_key": job.key, "response": number, "position": position}
        | {"criterion": criterion.criterion, "weight": criterion.weight, **msgspec.structs.asdict(verdict)}
        for number, row in enumerate(verdicts)
        for position, (criterion, verdict) in enumerate(zip(rubric, row, strict=True))
    ]
    tx.insert(schema.verdicts, rows)
    update = responses.update().where(*tx.matching(responses, job_key=job.key, response=bindparam("number")))
    tx.connection.execute(update, [{"number": number, "reward": each} for number, each in enumerate(rewards)])


def _summary(job: Job, revision: Revision, grades: Grades) -> dict[str, float]:
    rewards = [each for each in grades.rewards if each is not None]
    rows = [row for row, each in zip(grades.verdicts, grades.rewards, strict=True) if each is not None]
    base, end = len(revision.base_rubric), len(revision.rubric)

    def spread(part: slice) -> tuple[float, float]:
        return mean_and_std([reward(grades.rubric[part], row[part]) for row in rows])

    summary = {"reward_gap": max(rewards) - min(rewards), "constraints": len(revision.constraints)}
    summary["reward_mean"], summary["reward_std"] = mean_and_std(rewards)
    summary["base_reward_mean"], summary["base_reward_std"] = spread(slice(base))
    if job.purpose is Purpose.TRAIN and any(each.weight for each in revision.rubric[base:]):
        summary["constraint_reward_mean"] = spread(slice(base, end))[0]
    if job.purpose is Purpose.TRAIN and grades.rubric[end:]:
        # The first guard follows the revision's own criteria. An empty answer fails it, and has no artefact.
        guards = (row[end] for row in rows)
        summary["artefact_fraction"] = fmean(each != EMPTY and (each.score or 0) <= PASS_MARK for each in guards)
    return summary


def save_examination(tx: Transaction, job: Job, examination: Examination) -> None:
    if jobs.advance(tx, job, Stage.TUTOR):
        history.add_examination(
            tx, job, examination, tx.value(tx.select(schema.jobs, "policy_version", job_key=job.key))
        )


def scored_group(tx: Transaction, key: str) -> ScoredGroup:
    group = _GROUP.decode(tx.value(tx.select(token_payloads, "payload", job_key=key)))
    return ScoredGroup(group, tx.values(tx.select(responses, "reward", job_key=key).order_by(responses.c.response)))

"""What each stage produces. A result is saved in the same transaction that moves its job on."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import bindparam

from streamrl.messages import Group, Job, Purpose, ScoredGroup, Stage
from streamrl.rewards import mean_and_std
from streamrl.rubrics import Rubric, Verdict, reward
from streamrl.store import history, jobs, schema
from streamrl.store.database import Transaction
from streamrl.store.schema import responses, token_payloads
from streamrl.tutoring import Examination

_GROUP = msgspec.msgpack.Decoder(Group)


def save_rubric(tx: Transaction, job: Job, rubric: Rubric) -> None:
    if jobs.advance(tx, job, Stage.TUTOR):
        history.add_seed(tx, job.prompt_id, rubric)


def save_rollouts(tx: Transaction, job: Job, group: Group, texts: Sequence[str], answers: Sequence[str]) -> None:
    if job.purpose is Purpose.EVALUATE and group.version != job.min_version:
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


def answers(tx: Transaction, job: Job) -> list[str]:
    return tx.values(tx.select(responses, "answer", job_key=job.key).order_by(responses.c.response))


def save_verdicts(tx: Transaction, job: Job, rubric: Rubric, verdicts: Sequence[Sequence[Verdict]]) -> None:
    rewards = [reward(rubric, row) for row in verdicts]
    needed = 2 if job.purpose is Purpose.TRAIN else 1
    # The zeros of empty answers must not pass for a working judge.
    worked = None not in rewards or any(
        text and each is not None for text, each in zip(answers(tx, job), rewards, strict=True)
    )
    if worked and sum(each is not None for each in rewards) >= needed:
        mean, std = mean_and_std(rewards)
        scored = [row for row, each in zip(verdicts, rewards, strict=True) if each is not None]
        parts = _base_and_constraints(rubric, scored, history.base_criteria(tx, job.prompt_id))
        won = jobs.advance(tx, job, Stage.JUDGE, reward_mean=mean, reward_std=std, **parts)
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


def _base_and_constraints(rubric: Rubric, verdicts: Sequence[Sequence[Verdict]], base: int) -> dict[str, float]:
    mean, std = mean_and_std([reward(rubric[:base], row[:base]) for row in verdicts])
    parts = {"base_reward_mean": mean, "base_reward_std": std}
    if rubric[base:]:
        parts["constraint_reward_mean"] = mean_and_std([reward(rubric[base:], row[base:]) for row in verdicts])[0]
    return parts


def save_examination(tx: Transaction, job: Job, examination: Examination, pair: Sequence[str]) -> None:
    if jobs.advance(tx, job, Stage.TUTOR):
        version = tx.value(tx.select(schema.jobs, "policy_version", job_key=job.key))
        history.add_examination(tx, job, examination, pair, version)


def scored_group(tx: Transaction, key: str) -> ScoredGroup:
    group = _GROUP.decode(tx.value(tx.select(token_payloads, "payload", job_key=key)))
    return ScoredGroup(group, tx.values(tx.select(responses, "reward", job_key=key).order_by(responses.c.response)))

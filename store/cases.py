"""Gathering what the tutor may look at for one examination."""

from collections import defaultdict

from sqlalchemy import func

from streamrl.config import TutorConfig
from streamrl.messages import Job, Purpose, Route
from streamrl.rewards.rubrics import Verdict, reward
from streamrl.store import history
from streamrl.store.database import Transaction
from streamrl.store.schema import jobs, prompt_revisions, responses, verdicts
from streamrl.tutoring import Case, Visit
from streamrl.tutoring.triggers import reads_trained_groups

GAP_STEPS = 16


def gather(tx: Transaction, job: Job, config: TutorConfig, seed: int, draw: float) -> Case:
    revision = history.revision_of(tx, job)
    free = job.route is Route.DIRECT and reads_trained_groups(config)
    wanted = max(config.retire_after * bool(revision.constraints), free)
    visits = _visits(tx, job, wanted) if wanted else []
    key = visits[0].job_key if free and visits and visits[0].revision == revision.number else job.key

    rows = tx.rows(tx.select(responses, "response", "answer", "reward", "truncated", job_key=key).order_by("response"))
    scores = _scores(tx, key) if rows and job.route is not Route.SAMPLED else {}
    base = revision.base_rubric
    retired = tx.select(prompt_revisions, "constraint_text", prompt_id=job.prompt_id, edit="retire")
    recent = tx.select(jobs, func.avg(jobs.c.reward_gap), purpose=Purpose.TRAIN if free else Purpose.EXAMINE)
    recent = recent.where(jobs.c.step.between(job.step - GAP_STEPS, job.step + GAP_STEPS))
    return Case(
        revision,
        answers=[row["answer"] for row in rows],
        rewards=[row["reward"] for row in rows if scores],
        base_rewards=[reward(base, [Verdict(each.get(c.criterion)) for c in base]) for each in scores.values()],
        seed=seed,
        draw=draw,
        typical_gap=(tx.value(recent) or 0.0) if scores else 0.0,
        visits=visits,
        retired=[text for text in tx.values(retired) if text] if revision.number else [],
        truncated=[row["truncated"] for row in rows],
    )


def _visits(tx: Transaction, job: Job, count: int) -> list[Visit]:
    query = tx.select(jobs, "job_key", "revision", prompt_id=job.prompt_id, purpose=Purpose.TRAIN)
    latest = tx.pairs(query.where(jobs.c.reward_mean.is_not(None)).order_by(jobs.c.epoch.desc()).limit(count))
    visits = []
    for key, revision in latest.items():
        answered = tx.values(tx.select(responses, "response", job_key=key).where(responses.c.answer != ""))
        visits.append(Visit(key, revision, [row for number, row in _scores(tx, key).items() if number in answered]))
    return visits


def _scores(tx: Transaction, key: str) -> dict[int, dict[str, float | None]]:
    scores: dict[int, dict[str, float | None]] = defaultdict(dict)
    for row in tx.rows(tx.select(verdicts, "response", "criterion", "score", job_key=key).order_by("response")):
        scores[row["response"]][row["criterion"]] = row["score"]
    return scores

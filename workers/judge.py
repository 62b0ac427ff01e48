"""The judge worker: scores a group against the revision that it was sampled from."""

from streamrl import metrics
from streamrl.errors import RunFailedError
from streamrl.messages import Job, Purpose
from streamrl.prompts import Turn
from streamrl.rewards.grading import Grader
from streamrl.rewards.judges import make_judge
from streamrl.store import history, results
from streamrl.workers.worker import Worker


async def work(worker: Worker) -> None:
    config, store = worker.run.config, worker.run.store
    grader = Grader(config.judge, worker.run.templates, worker.engines)
    if config.judge.kind == "logit" and config.judge.engine == "openai":
        await _require_logprobs(worker)

    async def score(job: Job) -> None:
        revision = await store.glance(history.revision_of, job)
        answers, truncated = await store.glance(results.answers_and_cuts, job)
        base_only = job.purpose is Purpose.EXAMINE and config.tutor.trigger == "variance"
        rubric = revision.base_rubric if base_only else revision.rubric
        grades = await grader.grade(revision.messages, rubric, answers, worker.seed(job.key), truncated)
        verdicts = [each for row in grades.verdicts for each in row]
        metrics.JUDGMENTS.labels(worker.role).inc(len(verdicts))
        metrics.JUDGE_FAILURES.labels(worker.role).inc(sum(each.score is None for each in verdicts))
        await store.write(results.save_grades, job, revision, grades)

    await worker.serve(score, config.judge.jobs)


async def _require_logprobs(worker: Worker) -> None:
    """An API without them is refused now, and not when the first group has been paid for."""
    config = worker.run.config.judge
    judge = make_judge(await worker.engines.advisor(config), config, worker.run.templates)
    [[verdict]] = await judge.score((Turn("user", "Name a fruit."),), ["An apple."], ["Is it a fruit?"], seed=0)
    if verdict.failure:
        raise RunFailedError(f'{config.model} gives no log-probs ({verdict.failure}); set judge.kind = "reasoning"')

"""The judge worker: scores a group against the revision that it was sampled from."""

from streamrl import metrics
from streamrl.errors import RunFailedError
from streamrl.judges import Judge, grade, make_judge
from streamrl.messages import Job
from streamrl.prompts import Turn
from streamrl.store import history, results
from streamrl.workers.worker import Worker


async def work(worker: Worker) -> None:
    config, store = worker.run.config.judge, worker.run.store

    async def open_judge() -> Judge:
        return make_judge(await worker.engines.advisor(config), config, worker.run.templates)

    if config.kind == "logit" and config.engine == "openai":
        # An API without log-probs is refused now, and not when the first group has been paid for.
        [verdict] = await (await open_judge()).score(
            [(Turn("user", "Reply with the digit 5, and nothing else."),)], seed=0
        )
        if verdict.failure:
            raise RunFailedError(f'{config.model} gives no log-probs ({verdict.failure}); set judge.kind = "reasoning"')

    async def score(job: Job) -> None:
        revision = await store.read(history.revision_of, job)
        answers = await store.read(results.answers, job)
        # A rubric of nothing but checks never loads the model.
        judge = await open_judge() if any(each.check is None for each in revision.rubric) else None
        verdicts = await grade(judge, revision, answers, worker.seed(job.key))
        metrics.JUDGMENTS.labels(worker.role).inc(len(answers) * len(revision.rubric))
        metrics.JUDGE_FAILURES.labels(worker.role).inc(sum(each.score is None for row in verdicts for each in row))
        await store.write(results.save_verdicts, job, revision.rubric, verdicts)

    await worker.serve(score, config.jobs)

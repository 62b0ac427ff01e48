"""The tutor worker: writes missing rubrics, and examines pairs."""

from functools import partial

from streamrl.messages import Job, Purpose
from streamrl.rubric_writing import write_rubric
from streamrl.store import history, results
from streamrl.tutoring import Examiner
from streamrl.workers.run import prompt_fits
from streamrl.workers.worker import Worker


async def work(worker: Worker) -> None:
    config, store, templates = worker.run.config.tutor, worker.run.store, worker.run.templates
    advisor = await worker.engines.advisor(config)
    examiner = Examiner(advisor, config, templates["examine"], partial(prompt_fits, worker.run.config))

    async def handle(job: Job) -> None:
        seed = worker.seed(job.key)
        if job.purpose is Purpose.RUBRIC:
            messages = await store.read(history.seed_messages, job.prompt_id)
            rubric = await write_rubric(advisor, config, templates["rubric"], messages, seed)
            await store.write(results.save_rubric, job, rubric)
        else:
            revision = await store.read(history.revision_of, job)
            pair = await store.read(results.answers, job)
            await store.write(results.save_examination, job, await examiner.examine(revision, pair, seed), pair)

    await worker.serve(handle, config.jobs)

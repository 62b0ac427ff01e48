"""The tutor worker: writes missing rubrics, and examines pairs."""

from functools import partial

from streamrl.limits import prompt_fits
from streamrl.messages import Job, Purpose
from streamrl.rubric_writing import write_rubric
from streamrl.store import history, results
from streamrl.tutoring import Examiner
from streamrl.workers.worker import Worker


async def work(worker: Worker) -> None:
    config, store, templates = worker.run.config.tutor, worker.run.store, worker.run.templates
    fits = partial(prompt_fits, worker.run.config)

    async def handle(job: Job) -> None:
        # Opened on first use, since a run with its own rubrics and no trigger never needs the model.
        advisor = await worker.engines.advisor(config)
        seed = worker.seed(job.key)
        if job.purpose is Purpose.RUBRIC:
            messages = await store.read(history.seed_messages, job.prompt_id)
            rubric = await write_rubric(advisor, config, templates["rubric"], messages, seed)
            await store.write(results.save_rubric, job, rubric)
        else:
            revision = await store.read(history.revision_of, job)
            pair = await store.read(results.answers, job)
            examination = await Examiner(advisor, config, templates["examine"], fits).examine(revision, pair, seed)
            await store.write(results.save_examination, job, examination, pair)

    await worker.serve(handle, config.jobs)

"""The tutor worker: writes missing rubrics, and examines prompts."""

from streamrl.messages import Job, Purpose
from streamrl.store import cases, history, results
from streamrl.store.database import Transaction
from streamrl.tutoring import Case
from streamrl.tutoring.tutor import Tutor
from streamrl.workers.worker import Worker


async def work(worker: Worker) -> None:
    run, store = worker.run, worker.run.store
    tutor = Tutor(run.config, run.templates, worker.engines)

    def gather(tx: Transaction, job: Job, seed: int) -> Case:
        return cases.gather(tx, job, run.config.tutor, seed, run.current_plan(tx).draw(job.step, job.prompt_id))

    async def handle(job: Job) -> None:
        seed = worker.seed(job.key)
        if job.purpose is Purpose.RUBRIC:
            messages = await store.read(history.seed_messages, job.prompt_id)
            await store.write(results.save_rubric, job, await tutor.write_rubric(messages, seed))
        else:
            case = await store.read(gather, job, seed)
            await store.write(results.save_examination, job, await tutor.examine(case))

    await worker.serve(handle, run.config.tutor.jobs)

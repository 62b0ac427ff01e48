"""The rollout worker: samples a group, a pair or held-out answers from the latest weights."""

import asyncio
from functools import lru_cache, partial

from streamrl.concurrency import first_of
from streamrl.engines.base import Sampling
from streamrl.messages import Group, Job, Purpose, Route
from streamrl.store import history, results, training
from streamrl.tokenizer import load_tokenizer
from streamrl.workers.worker import Worker

RECENT_PROMPTS = 256


async def work(worker: Worker) -> None:
    config, store = worker.run.config, worker.run.store
    tokenizer = load_tokenizer(config.policy.model)
    sampler = await worker.engines.sampler(config.policy, store.run_id, worker.run.folder.locks)
    # A prompt's pair is followed, a few steps later, by its group.
    encode = lru_cache(RECENT_PROMPTS)(partial(tokenizer.encode_chat, think=config.policy.thinking))
    sizes = {
        Purpose.TRAIN: config.sampling.group_size,
        Purpose.EVALUATE: config.sampling.heldout_size,
        Route.SAMPLED: 2,
        Route.JUDGED: config.tutor.rollouts or config.sampling.group_size,
    }

    async def catch_up() -> None:
        for weights in await store.glance(training.published, 1):
            await sampler.follow(weights.version, worker.run.folder.weights.path / weights.folder)

    async def follow_announcements() -> None:
        async for _ in worker.bus.announcements():
            await catch_up()

    async def sample(job: Job) -> None:
        await catch_up()
        revision = await store.glance(history.revision_of, job)
        prompt_ids = await asyncio.to_thread(encode, revision.messages)
        # Held-out seeds are the same at every version, which takes noise out of the comparison.
        occasion = job.prompt_id if job.purpose is Purpose.EVALUATE else job.key
        seeds = [worker.seed(occasion, number) for number in range(sizes[job.route or job.purpose])]
        rollouts = await sampler.sample(prompt_ids, Sampling.of(config.sampling), seeds)
        texts = await asyncio.to_thread(tokenizer.decode_all, [rollout.token_ids for rollout in rollouts])
        answers = [tokenizer.answer(prompt_ids, text) for text in texts]
        await store.write(results.save_rollouts, job, Group(prompt_ids, rollouts), texts, answers)

    worker.shift.engine_versions = sampler.versions
    await first_of(worker.serve(sample, config.policy.jobs), follow_announcements())

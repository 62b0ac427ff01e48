"""How well the stages overlap, with engines that sleep. Each stage alone would take the same time a step.

Responses are log-normal (sigma 0.8, mean about 1,500, capped at 4,096). An engine decodes up to 256 sequences at once,
and a decoding step costs a fifth of a full batch's time plus four fifths in proportion to the batch, as on a GPU.
The tutor's pairs and replies share the policy's and the judge's engines, and count in their load.
"""

import argparse
import asyncio
import random
import tempfile
import time
from datetime import datetime
from pathlib import Path

from benchmarks.simulated import long_context_tokenizer, replace_the_trainer
from streamrl.cli.terminal import configure_logging
from streamrl.config_files import load_config
from streamrl.messages import Rollout
from tests.conftest import prompt_rows, write_rows
from tests.fakes import NO, ScriptedAdvisor, ScriptedEngines, ScriptedSampler
from tests.pipeline import column, run_to_end

SLOTS, FIXED_SHARE, TICK_SECONDS, WARM_UP_STEPS = 256, 0.2, 0.005, 4
CRITERIA, REPLY_SHARE = 2, 0.25


def length(seed):
    return min(random.Random(seed).lognormvariate(7.1, 0.8), 4096)


MEAN_LENGTH = sum(map(length, range(20_000))) / 20_000


class SleepingEngine:
    def __init__(self, tokens_a_second):
        self.rate, self.slots, self.running = tokens_a_second, asyncio.Semaphore(SLOTS), {}
        self.clock = asyncio.create_task(self.tick())

    async def decode(self, tokens):
        async with self.slots:
            self.running[done := asyncio.get_running_loop().create_future()] = tokens
            await done

    async def tick(self):
        last = time.perf_counter()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            elapsed, last = (now := time.perf_counter()) - last, now
            progress = elapsed * self.rate / (FIXED_SHARE * SLOTS + (1 - FIXED_SHARE) * len(self.running))
            for done in list(self.running):
                self.running[done] -= progress
                if self.running[done] <= 0:
                    del self.running[done]
                    done.cancelled() or done.set_result(None)


class SleepingSampler(ScriptedSampler):
    def __init__(self, step_seconds):
        super().__init__()
        self.engine = SleepingEngine(32 * (8 + 2) * MEAN_LENGTH / step_seconds)

    async def sample(self, prompt_ids, sampling, seeds):
        version = self.version
        await asyncio.gather(*(self.engine.decode(length(seed)) for seed in seeds))
        # The length rides in the log-prob, for the learner to sleep on.
        return [Rollout([1000 + seed % 40_000], [-length(seed)], version, False) for seed in seeds]


async def seconds_a_step(folder, lag, steps, step_seconds):
    rubric = [{"criterion": f"Is it {number}?", "weight": 1} for number in range(CRITERIA)]
    write_rows(folder / "prompts.jsonl", prompt_rows(32 * steps, rubric))
    model = long_context_tokenizer(folder / "model")
    settings = [
        f"run.dir={folder / 'run'}",
        f"data.path={folder / 'prompts.jsonl'}",
        f"train.max_lag={lag}",
        "train.epochs=1",
    ]
    settings += [
        f"{role}.{each}" for role in ("policy", "judge") for each in (f"model={model}", "engine=local", "device=cpu")
    ]
    config = load_config("paper", [*settings, "train.device=cpu"])
    judging = SleepingEngine(32 * (8 * CRITERIA + 1) * REPLY_SHARE * MEAN_LENGTH / step_seconds)

    async def reply(question):
        await judging.decode(REPLY_SHARE * length(question.seed))
        return NO if "mastered" in question.messages[0].content else str(question.seed % 101)

    def learning_seconds(groups):
        return step_seconds * sum(-r.logprobs[0] for each in groups for r in each.group.rollouts) / (256 * MEAN_LENGTH)

    replace_the_trainer(learning_seconds)
    run = await run_to_end(config, ScriptedEngines(SleepingSampler(step_seconds), ScriptedAdvisor(reply)))
    times = [datetime.fromisoformat(each) for each in column(run, "SELECT created_at FROM steps ORDER BY step")]
    # The last steps have no later work beside them, and would flatter the rate.
    times = times[WARM_UP_STEPS - 1 : len(times) - lag - config.tutor.lead]
    return (times[-1] - times[0]).total_seconds() / (len(times) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 2, 3, 4])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--step-seconds", type=float, default=3)
    options = parser.parse_args()
    configure_logging()
    for lag in options.lags:
        with tempfile.TemporaryDirectory() as folder:
            seconds = asyncio.run(seconds_a_step(Path(folder), lag, options.steps, options.step_seconds))
        print(
            f"max_lag {lag}: {seconds:.2f} s a step, {options.step_seconds / seconds:.0%} of the slowest stage's rate",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Groups a second through five worker processes, NATS and PostgreSQL, with engines that take no time.

A group is 8,192 + 8 x 4,096 tokens of real text with 7 judged criteria, and every prompt is examined by the tutor.
Prompts that the timed steps do not reach are short, since importing them would only time the tokenizer.
"""

import argparse
import asyncio
import multiprocessing
import random
import resource
import tempfile
from pathlib import Path

from benchmarks.simulated import long_context_tokenizer, replace_the_trainer
from streamrl.bus.jetstream import JetStreamBus
from streamrl.cli.terminal import configure_logging
from streamrl.config_files import load_config
from streamrl.data import read_prompts
from streamrl.messages import Role, Rollout
from streamrl.plan import Plan
from streamrl.tokenizer import load_tokenizer
from streamrl.workers.hosting import host
from streamrl.workers.run import join_run, open_run
from tests import servers
from tests.conftest import write_rows
from tests.fakes import NO, ScriptedAdvisor, ScriptedEngines, ScriptedSampler
from tests.pipeline import assert_each_trained_once, column

WARM_UP_STEPS = 4


class InstantSampler(ScriptedSampler):
    def __init__(self, corpus):
        super().__init__()
        self.corpus, self.logprobs = corpus, [-random.random() for _ in range(4096)]

    async def sample(self, prompt_ids, sampling, seeds):
        starts = [seed % (len(self.corpus) - 4096) for seed in seeds]
        return [Rollout(self.corpus[at : at + 4096], self.logprobs, self.version, False) for at in starts]


class InstantAdvisor(ScriptedAdvisor):
    async def answer(self, question):
        return NO

    async def choose(self, conversations, choices):
        return [[(share := random.random()), *[0] * 8, 1 - share] for _ in conversations]


def work(config, role, corpus, peaks):
    async def serve():
        run = join_run(config)
        bus = await JetStreamBus.connect(config.bus, run.store.run_id)
        await host(run, bus, [role], ScriptedEngines(InstantSampler(corpus), InstantAdvisor()))
        await bus.aclose()

    if role is Role.LEARNER:
        replace_the_trainer(lambda _: 0)
    configure_logging()
    asyncio.run(serve())
    usage = resource.getrusage(resource.RUSAGE_SELF)
    status = Path("/proc/self/status").read_text()
    peaks.put(
        (role.value, int(status.partition("VmHWM:")[2].split()[0]) // 1024, round(usage.ru_utime + usage.ru_stime, 1))
    )


def measure(text, count, steps, folder, bus_url, store_url):
    model, data = long_context_tokenizer(folder / "model"), folder / "prompts.jsonl"
    (folder / "run.toml").write_text(f"""
        run.dir = "run"
        data.path = "prompts.jsonl"
        policy.model = "{model}"
        judge = {{model = "{model}", kind = "logit", guards = false}}
        train.max_steps = {steps}
        bus.url = "{bus_url}"
        store.url = "{store_url}"
    """)
    config, tokenizer = load_config(str(folder / "run.toml")), load_tokenizer(str(model))
    corpus, ids = tokenizer.encode(text), [f"p{number}" for number in range(count)]
    plan = Plan(config, dict.fromkeys(ids, 1))
    timed = {prompt for step in range(1, steps + 1) for prompt in plan.prompts(step)}
    rubric = [{"criterion": f"Does the response meet requirement {number}?", "weight": 100} for number in range(7)]

    def prompt_text(name):
        start = random.randrange(len(corpus) - 8192)
        return f"{name} {tokenizer.decode(corpus[start : start + (8100 if name in timed else 20)])}?"

    write_rows(data, [{"id": name, "prompt": prompt_text(name), "rubric": rubric} for name in ids])
    run, context = open_run(config), multiprocessing.get_context("spawn")
    assert run.plan.prompt_ids == ids, "a prompt was left out, so the timed steps would have short ones"
    peaks = context.Queue()
    workers = [context.Process(target=work, args=(config, role, corpus, peaks)) for role in Role]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert_each_trained_once(run)
    times = column(run, "SELECT created_at FROM steps ORDER BY step")[WARM_UP_STEPS - 1 :]
    rate = 32 * (len(times) - 1) / (times[-1] - times[0]).total_seconds()
    print(f"{count} prompts: {rate:.1f} groups/s; (role, peak MB, CPU seconds): {sorted(peaks.get() for _ in workers)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a JSONL file of real prompts, as a source of text")
    parser.add_argument("--counts", type=int, nargs="+", default=[4000, 40000])
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    text = "\n".join(prompt.messages[-1].content for prompt in read_prompts(options.prompts).values())
    for count in options.counts:
        with (
            tempfile.TemporaryDirectory() as name,
            servers.running_postgres() as postgres,
            servers.Nats(Path(name, "nats")) as nats,
        ):
            measure(text, count, options.steps, Path(name), nats.url, postgres.new_database())


if __name__ == "__main__":
    main()

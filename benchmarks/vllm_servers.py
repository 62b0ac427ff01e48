"""On real vLLM servers: rollouts against vLLM's own benchmark, a weight update's pause, and the judge's prefill."""

import argparse
import asyncio
import json
import os
import random
import subprocess
import tempfile
import time
import urllib.request
from contextlib import aclosing
from pathlib import Path

from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import workload
from streamrl.cli import serving
from streamrl.config_files import load_config
from streamrl.engines.base import Sampling
from streamrl.engines.pool import Engines
from streamrl.engines.remote.launch import server_program
from streamrl.engines.remote.server import key_of
from streamrl.learning.publishing import Publisher
from streamrl.learning.ranks import join_ranks
from streamrl.learning.trainer import Trainer
from streamrl.modeling.tree import build_tree
from streamrl.prompts import Turn
from streamrl.rewards.judges import grade, make_judge
from streamrl.rewards.rubrics import Criterion
from streamrl.templating import load_templates
from streamrl.tokenizer import load_tokenizer
from tests.servers import free_port

PROMPT_TOKENS, RESPONSE_TOKENS, SEQUENCES = 32, 64, 32


def counter(urls, name):
    families = (
        each
        for url in urls
        for each in text_string_to_metric_families(urllib.request.urlopen(f"{url}/metrics").read().decode())
    )
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}_total")


async def rollouts(config, engines, corpus, folder):
    sampler = await engines.sampler(config.policy, "benchmark", folder)
    publisher = Publisher(Trainer(config, join_ranks(config.train.device, config.policy.model)), config.policy)
    publisher.write(publisher.snapshot(0), folder, None)
    await sampler.follow(0, folder)
    print(f"pause for a weight update: {REGISTRY.get_sample_value('streamrl_weight_update_seconds_sum'):.1f} s")

    sampling = Sampling(RESPONSE_TOKENS, **workload.SAMPLING)
    # Distinct prompts, as in the server's benchmark, although a real group shares its own.
    prompts = [corpus[at : at + PROMPT_TOKENS] for at in random.Random(0).sample(range(len(corpus) - 99), SEQUENCES)]
    await sampler.sample(prompts[0], Sampling(4, **workload.SAMPLING), range(2))
    started = time.perf_counter()
    groups = await asyncio.gather(*(sampler.sample(prompt, sampling, [seed]) for seed, prompt in enumerate(prompts)))
    ours = sum(len(rollout.token_ids) for group in groups for rollout in group) / (time.perf_counter() - started)

    command = [server_program(config, "vllm"), "bench", "serve", "--base-url", config.policy.server_urls[0]]
    command += ["--model", workload.MODEL, "--dataset-name", "random", "--num-prompts", str(SEQUENCES)]
    command += ["--random-input-len", str(PROMPT_TOKENS), "--random-output-len", str(RESPONSE_TOKENS)]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in workload.SAMPLING.items()]
    command += ["--save-result", "--result-filename", folder / "result"]
    environment = os.environ | {"OPENAI_API_KEY": key_of(config.policy)}
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True, env=environment)
    own = json.loads((folder / "result").read_text())["output_throughput"]
    print(f"rollouts: {ours:.1f} tokens/s, `vllm bench serve` {own:.1f}: {ours / own:.0%}")


async def judging(config, engines, corpus, _):
    judge, tokenizer = (
        make_judge(await engines.advisor(config.judge), config.judge, load_templates()),
        load_tokenizer(workload.MODEL),
    )
    rubric, draw = tuple(Criterion(text, 1) for text in workload.CRITERIA), random.Random(0)

    def text(tokens):
        at = draw.randrange(len(corpus) - tokens)
        return tokenizer.decode(corpus[at : at + tokens]).strip()

    groups = [(text(400), [text(700) for _ in range(3)]) for _ in range(2)]
    await asyncio.gather(*(grade(judge, (Turn("user", prompt),), rubric, answers, 0) for prompt, answers in groups))
    cases = [
        judge.template.fill(prompt=p, response=a, criterion=c)
        for p, answers in groups
        for a in answers
        for c in workload.CRITERIA
    ]
    prompts = tokenizer.encode_chats(cases, think=config.judge.thinking)
    urls, distinct = config.judge.server_urls, len(build_tree(prompts).tokens)
    prefilled = counter(urls, "prefix_cache_queries") - counter(urls, "prefix_cache_hits")
    print(f"judge: prefilled {prefilled:.0f} for {distinct} distinct tokens ({prefilled / distinct:.2f}x)")
    print("requests on each replica:", [counter([url], "request_success") for url in urls])


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a JSONL file of real prompts, as a source of text")
    parser.add_argument("vllm", help="the virtual environment with vLLM")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    rows = map(json.loads, Path(options.prompts).read_text().strip().split("\n"))
    corpus = load_tokenizer(workload.MODEL).encode("\n".join(row["prompt"] for row in rows))
    for part, role, device in ((rollouts, "policy", "cpu"), (judging, "judge", "cpu,cpu")):
        with tempfile.TemporaryDirectory() as folder:
            settings = [
                f"run.dir={folder}/run",
                f"servers.vllm={options.vllm}",
                "sampling.max_tokens=1024",
                "train.kl=0",
            ]
            settings += [f"{role}.engine=vllm", f"{role}.device={device}", f"{role}.port={free_port()}"]
            settings += ["judge.kind=reasoning", "judge.reason_chars=20", "judge.guards=false", *options.overrides]
            config = load_config("smoke", settings)
            async with aclosing(Engines()) as engines:
                await serving.with_servers(config, part(config, engines, corpus, Path(folder)))


if __name__ == "__main__":
    asyncio.run(main())

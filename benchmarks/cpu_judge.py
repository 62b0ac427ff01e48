"""The logit judge against one forward for each (response, criterion), on real prompts and sampled answers."""

import argparse
import asyncio
import time

import torch

from benchmarks import workload
from benchmarks.trl_peer import PlainJudge
from streamrl.config import JudgeConfig
from streamrl.engines.base import Sampling
from streamrl.engines.local.engine import LocalEngine
from streamrl.prompts import Turn
from streamrl.rewards.judges import grade, make_judge
from streamrl.rewards.rubrics import Criterion
from streamrl.templating import load_templates


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a JSONL file of real prompts")
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    config = JudgeConfig(model=workload.MODEL, kind="logit")
    engine, plain = await LocalEngine.open(config), PlainJudge()
    judge, rubric = make_judge(engine, config, load_templates()), tuple(Criterion(c, 1) for c in workload.CRITERIA)
    seconds = worst = 0
    for prompt in workload.real_prompts(options.prompts, 0)[: options.groups]:
        messages = (Turn("user", prompt),)
        ids = plain.tokenizer.encode_chat(messages, think=False)
        rollouts = await engine.sample(
            ids, Sampling(options.max_tokens, **workload.SAMPLING), range(workload.GROUP_SIZE)
        )
        answers = [plain.tokenizer.decode(rollout.token_ids).strip() for rollout in rollouts]
        started = time.perf_counter()
        verdicts = await grade(judge, messages, rubric, answers, 0)
        seconds += time.perf_counter() - started
        scores = torch.tensor([[verdict.score for verdict in row] for row in verdicts])
        worst = max(worst, (scores - plain.scores(prompt, answers)).abs().max().item())
    print(f"ours {seconds:.1f} s, plain {plain.seconds:.1f} s: {plain.seconds / seconds:.1f}x; largest gap {worst:.1e}")


if __name__ == "__main__":
    asyncio.run(main())

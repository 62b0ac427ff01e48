"""The local engine, as the `logit` judge and as the sampler."""

import random

import torch

from benchmarks.gpu.bench import JUDGE, POLICY, compiled_graphs
from streamrl.config import ModelConfig
from streamrl.engines.base import Sampling
from streamrl.engines.local.decoder import Decoder, Row
from streamrl.messages import Group, Rollout, ScoredGroup
from streamrl.modeling.forward import next_token_odds
from streamrl.modeling.fusing import fuse_layers
from streamrl.modeling.loading import prepare_model

DIGITS = list(range(15, 25))


def judge(bench):
    def cases():
        start, criteria = bench.tokens(500), [bench.tokens(30) for _ in range(7)]
        return [start + response + criterion for response in map(bench.tokens, [700] * 8) for criterion in criteria]

    model, groups = bench.model(JUDGE, bench.device.dtype), [cases() for _ in range(32)]
    with torch.no_grad():
        inputs = torch.tensor(groups[0], device=bench.device.torch).split(8)
        logits = torch.cat([model(each, use_cache=False, logits_to_keep=1).logits[:, 0] for each in inputs])
    model = _as_served(bench, model)
    odds = torch.nn.functional.normalize(torch.tensor(next_token_odds(model, groups[0], DIGITS)), p=1)
    gap = (odds - logits[:, DIGITS].float().softmax(-1).cpu()).abs().mean().item()
    result = bench.timed(lambda: [next_token_odds(model, each, DIGITS) for each in groups])
    return {"ok": gap < (1e-5 if bench.tiny else 0.02), "gap_to_stock": gap} | result


def decoder(bench):
    """As many rows as the default cache holds. Their log-probs must be the learner's, but for rounding."""
    model = _as_served(bench, bench.model(POLICY, bench.device.dtype))
    batcher = Decoder(model, set(), ModelConfig().cache_tokens)

    def generate(groups):
        batcher.waiting.extend(row for group in groups for row in group)
        while not all(row.finished for group in groups for row in group):
            batcher.advance()

    def rows(prompts, tokens):
        sampling = Sampling(bench.length(tokens), 0.6, 0.95, 20)
        return [[Row(ids, sampling, random.Random(n)) for n in range(8)] for ids in map(bench.tokens, [400] * prompts)]

    generate(rows(2, 4))
    groups, graphs = rows(12, 256), compiled_graphs()
    result = bench.timed(lambda: generate(groups))
    tokens = sum(len(row.token_ids) for group in groups for row in group)
    result |= {"tokens_a_second": tokens / result["seconds"], "new_graphs": compiled_graphs() - graphs}

    rollouts = [Rollout(row.token_ids, row.logprobs, 0, True) for row in groups[0]]
    scored = ScoredGroup(Group(groups[0][0].prompt_ids, rollouts), [10.0 * n**2 for n in range(8)])
    mismatch = bench.trainer().step(1, [scored]).sampler_mismatch
    return {"ok": mismatch < (1e-4 if bench.tiny else 0.1), "sampler_mismatch": mismatch} | result


def _as_served(bench, model):
    model = prepare_model(model, bench.device)
    if not bench.tiny:
        fuse_layers(model)
    return model

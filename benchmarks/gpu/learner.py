"""The learner: its gradients, its step, and what it writes."""

import tempfile
from pathlib import Path

import torch

from benchmarks.gpu.bench import POLICY, compiled_graphs
from streamrl.config import ModelConfig
from streamrl.learning.precision import narrow
from streamrl.learning.publishing import Publisher
from streamrl.modeling.forward import is_packed
from streamrl.projection import LEARNER_PASSES, PEAK_FLOPS
from tests.tiny import save_tokenizer

PARITY_LAYERS = 4


def parity(bench, budget=None):
    """The whole fast path against the stock model in fp32. The stock model in bf16 shows what rounding alone costs."""
    trainer, [scored] = bench.trainer(budget, num_hidden_layers=PARITY_LAYERS), bench.long_tailed(1)
    [minibatch] = trainer.minibatches([scored])
    logprobs = torch.cat([trainer.frozen_scores(part).logprobs for part in minibatch.parts])
    trainer.accumulate_gradients(minibatch, {})
    exact = _by_the_stock_model(bench, scored, torch.float32)
    ours = _errors(logprobs, _gradient(trainer.masters.weights.values()), *exact)
    stock = _errors(*_by_the_stock_model(bench, scored, bench.device.dtype), *exact)
    close = all(ours[name] < 1.5 * stock[name] + 1e-4 for name in ours)
    return {"ok": is_packed(trainer.model) and close, **ours, "stock": stock}


def parity_when_recomputing(bench):
    return parity(bench, budget=2 if bench.tiny else 100)


def step(bench, lora_rank=0):
    trainer, batch = bench.trainer(lora_rank=lora_rank), bench.long_tailed(32)
    warm_up = bench.timed(lambda: trainer.step(1, bench.long_tailed(10)))
    graphs = compiled_graphs()
    result = bench.timed(lambda: trainer.step(2, batch))
    tokens = sum(len(s.group.prompt_ids) + sum(len(r.token_ids) for r in s.group.rollouts) for s in batch)
    result |= {"tokens": tokens, "new_graphs": compiled_graphs() - graphs, "warm_up_seconds": warm_up["seconds"]}
    if not lora_rank:
        flops = LEARNER_PASSES * 2 * trainer.model.num_parameters() * tokens
        result["share_of_peak_without_attention"] = flops / result["seconds"] / PEAK_FLOPS
        largest = [bench.group(8192, [4096] * 8) for _ in range(2)]
        result["two_largest_groups"] = bench.timed(lambda: trainer.step(3, largest))
    return {"ok": not result["new_graphs"]} | result


def lora_step(bench):
    return step(bench, lora_rank=16)


def saving(bench):
    """Training waits for a snapshot and for a checkpoint. The times of writing and reading are mostly the disk's."""
    trainer = bench.trainer()
    trainer.step(1, bench.long_tailed(1))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trainer.model.config.save_pretrained(folder)
        save_tokenizer(folder)
        publisher = Publisher(trainer, ModelConfig(model=name, engine="vllm"))
        probe = publisher.snapshot(1).probe
        result = {"snapshot": bench.timed(lambda: publisher.snapshot(1)), "probe_noise": probe.bf16_noise}
        result["save"] = bench.timed(lambda: trainer.save(folder))
        trainer.step(25, bench.long_tailed(1))
        moved = publisher.snapshot(2).probe.logprobs != probe.logprobs
        result["load"] = bench.timed(lambda: trainer.load(folder))
    return {"ok": moved and publisher.snapshot(1).probe == probe} | result


def _by_the_stock_model(bench, scored, dtype):
    """A group's log-probs and gradient, one sequence at a time."""
    model = bench.model(POLICY, torch.float32, num_hidden_layers=PARITY_LAYERS)
    narrow(model, dtype)
    rewards, prompt, rollouts = torch.tensor(scored.rewards), scored.group.prompt_ids, scored.group.rollouts
    tokens, found = sum(len(each.token_ids) for each in rollouts), []
    for rollout, advantage in zip(rollouts, (rewards - rewards.mean()) / rewards.std(), strict=True):
        ids = torch.tensor([prompt + rollout.token_ids], device=bench.device.torch)
        logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float()
        logprobs = (logits / 0.6).log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
        weights = (logprobs.detach() + 12).exp().clamp(max=2)
        (-(weights * logprobs).sum() * advantage / tokens).backward()
        found.append(logprobs.detach())
    return torch.cat(found), _gradient(model.parameters())


def _gradient(parameters):
    return torch.cat([each.grad.flatten().float() for each in parameters])


def _errors(logprobs, gradient, exact_logprobs, exact_gradient):
    return {
        "logprob_gap": (logprobs - exact_logprobs).abs().mean().item(),
        "gradient_error": ((gradient - exact_gradient).norm() / exact_gradient.norm()).item(),
    }

"""One batch, with every term of the loss active, against two implementations that share no code with ours."""

import math
import statistics

import pytest
import torch
from datasets import Dataset
from msgspec.structs import replace
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from streamrl.learning import scoring
from streamrl.learning.batches import make_minibatches
from streamrl.learning.trainer import Trainer
from tests import tiny
from tests.groups import ALONE, make_groups, perturb

KL, CLIP, CAP, TEMPERATURE = 0.1, 0.2, 1.2, 0.6
START, CURRENT, SAMPLER = (0.01, 1), (0.01, 2), (0.02, 3)


@pytest.fixture(scope="module")
def batch(model):
    groups = make_groups(perturb(tiny.stock_model(model), *SAMPLER), 4)
    return [*groups[:3], replace(groups[3], rewards=[50.0] * 4)]


def examples(model, batch, dtype):
    """For each response: prompt, tokens, advantage, and the start-of-step, reference and sampler log-probs."""
    reference, start = tiny.stock_model(model, dtype), perturb(tiny.stock_model(model), *START).to(dtype)
    for scored in batch:
        mean, std = statistics.mean(scored.rewards), statistics.stdev(scored.rewards)
        for rollout, reward in zip(scored.group.rollouts, scored.rewards, strict=True):
            ids = scored.group.prompt_ids, rollout.token_ids
            frozen = [tiny.stock_logprobs(each, *ids, TEMPERATURE).detach() for each in (start, reference)]
            yield *ids, (reward - mean) / (std + 1e-6), *frozen, torch.tensor(rollout.logprobs)


def current_model(model):
    return perturb(perturb(tiny.stock_model(model), *START), *CURRENT)


def gradient(model):
    return torch.cat([parameter.grad.flatten().double() for parameter in model.parameters()])


@pytest.fixture(scope="module")
def by_float64(model, batch):
    current, terms, clipped, capped = current_model(model).double(), [], 0, 0
    for prompt, tokens, advantage, start, reference, sampler in examples(model, batch, torch.float64):
        for index, now in enumerate(tiny.stock_logprobs(current, prompt, tokens, TEMPERATURE)):
            ratio, weight = torch.exp(now - start[index]), math.exp(start[index] - sampler[index])
            if (advantage > 0 and ratio > 1 + CLIP) or (advantage < 0 and ratio < 1 - CLIP):
                ratio, clipped = 1 + math.copysign(CLIP, advantage), clipped + 1
            capped += weight > CAP
            drift = reference[index] - now
            terms.append(-min(weight, CAP) * ratio * advantage + KL * (torch.exp(drift) - drift - 1))
    assert 0 < clipped < len(terms)
    assert 0 < capped < len(terms)
    loss = sum(terms) / len(terms)
    loss.backward()
    return loss.item(), gradient(current)


@pytest.fixture(scope="module")
def by_trl(model, batch, tmp_path_factory):
    settings = GRPOConfig(
        output_dir=tmp_path_factory.mktemp("trl"),
        beta=KL,
        epsilon=CLIP,
        temperature=TEMPERATURE,
        loss_type="dapo",
        use_bias_correction_kl=False,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=CAP,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    data = Dataset.from_dict({"prompt": ["unused"] * 8})
    trainer = GRPOTrainer(current_model(model), lambda **_: [], settings, train_dataset=data)
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1
    prompts, tokens, advantages, *logps = zip(*examples(model, batch, torch.float32), strict=True)

    inputs = {"advantages": torch.tensor(advantages), "num_items_in_batch": torch.tensor(sum(map(len, tokens)))}
    for name, rows, side in (("prompt", prompts, "left"), ("completion", tokens, "right")):
        inputs[f"{name}_ids"] = pad_sequence([torch.tensor(row) for row in rows], True, padding_side=side)
        inputs[f"{name}_mask"] = pad_sequence([torch.ones(len(row)).long() for row in rows], True, padding_side=side)
    for name, rows in zip(("old", "ref", "sampling"), logps, strict=True):
        inputs[f"{name}_per_token_logps"] = pad_sequence(list(rows), True)
    loss = trainer._compute_loss(trainer.model.train(), inputs)
    loss.backward()
    return loss.item(), gradient(trainer.model)


@pytest.mark.parametrize("oracle", ["by_float64", "by_trl"])
@pytest.mark.parametrize(("budget", "head_chunk"), [(1, 1024), (9, 1024), (20, 1024), (45, 7), (10_000, 16)])
def test_loss_and_gradient_however_the_batch_is_split(
    request, monkeypatch, configure, batch, oracle, budget, head_chunk
):
    monkeypatch.setitem(scoring.HEAD_CHUNK, "cpu", head_chunk)
    config = configure(
        train__kl=KL,
        train__sampler_weight_cap=CAP,
        train__std_floor=0,
        train__minibatch_prompts=4,
        train__microbatch_tokens=budget,
    )
    trainer = Trainer(config, ALONE)
    [minibatch] = make_minibatches(batch, config.train, ALONE)
    perturb(trainer.model, *START)
    start = {part: trainer.frozen_scores(part) for part in minibatch.parts}
    perturb(trainer.model, *CURRENT)

    sums = trainer.accumulate_gradients(minibatch, start)

    loss, expected = request.getfixturevalue(oracle)
    assert sums["loss"] / sums["tokens"] == pytest.approx(loss, abs=1e-5)
    assert (gradient(trainer.model) - expected).norm() < 1e-5 * expected.norm()

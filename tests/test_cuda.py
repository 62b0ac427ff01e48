"""What only a GPU runs: bf16, flash attention and compiled layers. `python -m benchmarks.gpu` has full-size models."""

import asyncio
import math
import re
from statistics import fmean

import pytest
import torch
from msgspec.structs import replace

from streamrl.config import ModelConfig
from streamrl.engines.base import Question, Regex, Sampling
from streamrl.engines.local.engine import LocalEngine
from streamrl.learning.publishing import Publisher
from streamrl.learning.ranks import join_ranks
from streamrl.learning.trainer import Trainer
from streamrl.messages import KeptIds
from streamrl.modeling.attention import TreeLayout
from streamrl.modeling.tree import build_tree
from streamrl.probes import ProbeError
from streamrl.prompts import Turn
from tests import tiny
from tests.commands import ask_sqlite, started, streamrl
from tests.groups import ALONE, make_groups
from tests.test_cli import LONG, assert_finished_whole, wait_for_step

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), pytest.mark.timeout(600)]

# The mean distance between the tiny model's log-probs in bf16 and in fp32 is well under this.
BF16_NOISE = 0.05
KINDS = {"qwen3": {}, "llama": {}, "mistral": {"sliding_window": 4}}


@pytest.fixture(autouse=True)
def no_graphs_of_other_models():
    torch.compiler.reset()


@pytest.fixture
def gpu(model):
    return join_ranks("auto", model)


def relative_error(actual, expected):
    return ((actual.cpu().float() - expected).norm() / expected.norm()).item()


def test_flash_attention_over_a_tree_matches_plain_attention(gpu):
    # So many branches of a long prompt have their keys gathered again in the backward pass.
    tree = build_tree([[0] * 300 + [n] * 37 * n + [9 + leaf] * leaf for n in range(1, 5) for leaf in range(1, 4)])
    *inputs, upstream = (torch.randn(1, heads, len(tree.tokens), 64).bfloat16() for heads in (4, 2, 2, 4))

    def attend(device):
        leaves = [each.to(device.torch, device.dtype, copy=True).requires_grad_() for each in inputs]
        output = TreeLayout(tree, device.torch).attend(0, *leaves, 0.2)
        return output, *torch.autograd.grad(output, leaves, upstream.to(output))

    assert max(map(relative_error, attend(gpu.device), attend(ALONE.device))) < 0.01


@pytest.mark.parametrize("kind", KINDS)
async def test_rollouts_that_join_and_leave_match_the_stock_model(tmp_path, kind):
    model = tiny.save_model(tmp_path, kind, **KINDS[kind])
    engine, stock = await LocalEngine.open(ModelConfig(model=model, cache_tokens=300)), tiny.stock_model(model)
    requests = [([5, 6, 7] + [n] * n, Sampling(30 - 4 * n, 1.0, 0.95, 20), range(n, n + 3)) for n in range(6)]
    gaps = [
        (torch.tensor(each.logprobs) - tiny.stock_logprobs(stock, request[0], each.token_ids)).abs().mean().item()
        for request, group in zip(requests, await asyncio.gather(*(engine.sample(*r) for r in requests)), strict=True)
        for each in group
    ]
    assert 0 < fmean(gaps) < BF16_NOISE


async def test_a_reply_keeps_its_form(model):
    engine, form = await LocalEngine.open(ModelConfig(model=model)), Regex("[a-c]{30}!")
    questions = [Question((Turn("user", "Hello"),), form, Sampling(40, 1, 1, 0), False, seed) for seed in range(4)]
    assert all(re.fullmatch(form.pattern, reply) for reply in await asyncio.gather(*map(engine.answer, questions)))


@pytest.mark.parametrize(("kind", "lora_rank"), [("qwen3", 0), ("qwen3", 4), ("llama", 0), ("mistral", 0)])
def test_a_step_matches_the_cpus(configure, gpu, tmp_path, kind, lora_rank):
    model = tiny.save_model(tmp_path / "model", kind, **KINDS[kind])
    config = configure(policy__model=model, train__lora_rank=lora_rank, train__minibatch_prompts=4)
    groups = make_groups(tiny.stock_model(model), 8)
    # A server that kept only the token that it drew reports a log-prob of zero.
    sure = groups[0].group.rollouts[0]
    ones = [1] * len(sure.token_ids)
    groups[0].group.rollouts[0] = replace(sure, logprobs=[0.0] * len(ones), kept=KeptIds(ones, sure.token_ids))
    actual, expected = (Trainer(config, ranks).step(2, groups) for ranks in (gpu, ALONE))
    assert actual.updates == 2
    assert 0 < actual.sampler_mismatch < 2 * BF16_NOISE
    assert (actual.grad_norm, actual.entropy) == pytest.approx((expected.grad_norm, expected.entropy), rel=0.1)


@pytest.mark.parametrize("lora_rank", [0, 4])
async def test_trained_weights_are_restored_published_and_recognised(configure, model, gpu, tmp_path, lora_rank):
    config = configure(train__lora_rank=lora_rank, train__learning_rate=0.01)
    trainer, resumed = Trainer(config, gpu), Trainer(config, gpu)
    publisher = Publisher(trainer, replace(config.policy, engine="vllm"))
    first, groups = publisher.snapshot(0).probe, make_groups(tiny.stock_model(model), 4)
    trainer.step(2, groups)
    trainer.save(tmp_path)
    resumed.load(tmp_path)
    torch.testing.assert_close(resumed.serving_weights(), trainer.serving_weights(), atol=0, rtol=0)

    snapshot, folder = publisher.snapshot(1), tmp_path / "published"
    folder.mkdir()
    publisher.write(snapshot, folder, None)
    probe = snapshot.probe.after(first)

    def as_a_server_sees(name):
        ids = torch.tensor(probe.token_ids, device=gpu.device.torch)
        logits = tiny.stock_model(name, torch.bfloat16).to(ids.device)(ids[None]).logits[0, :-1]
        return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()

    assert probe.check(as_a_server_sees(folder), fp32=False)
    with pytest.raises(ProbeError, match="version 0"):
        probe.check(as_a_server_sees(model), fp32=False)

    engine = await LocalEngine.open(config.policy)
    await engine.follow(1, folder)
    [rollout] = await engine.sample([1, 2], Sampling(40, 1.0, 1.0, 0), [0])
    expected = tiny.stock_logprobs(tiny.stock_model(folder), [1, 2], rollout.token_ids)
    assert (torch.tensor(rollout.logprobs) - expected).abs().mean() < BF16_NOISE
    assert resumed.step(3, groups).grad_norm == pytest.approx(trainer.step(3, groups).grad_norm, rel=0.05)


def test_train_is_killed_and_resumes(config_file, tmp_path):
    run, settings = (
        tmp_path / "run",
        LONG | {"run__stall_seconds": 300, "tutor__trigger": "pairwise", "tutor__rounds": 1},
    )
    with started("train", config_file, **settings):
        wait_for_step(run, 7)
    assert ask_sqlite(run, "SELECT max(step) < 24 FROM training_steps") == [(1,)]
    streamrl("train", config_file, **settings)
    assert_finished_whole(run, 96)
    [(mismatch, kl)] = ask_sqlite(run, "SELECT min(sampler_mismatch), max(kl) FROM training_steps")
    assert 1e-4 < mismatch < 2 * BF16_NOISE
    assert 0 < kl < math.inf

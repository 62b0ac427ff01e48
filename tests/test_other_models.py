"""LoRA, and models whose attention the token tree cannot express."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from streamrl.config import ModelConfig
from streamrl.engines.base import Sampling
from streamrl.engines.local.engine import LocalEngine
from streamrl.learning.publishing import Publisher
from streamrl.learning.trainer import Trainer
from streamrl.modeling.forward import is_packed
from tests import tiny
from tests.conftest import on_servers
from tests.fake_servers import FakeSglang, FakeVllm
from tests.groups import ALONE, make_groups
from tests.pipeline import assert_each_trained_once, column, run_to_end

UNPACKABLE = {
    "mistral": {"sliding_window": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}


@pytest.fixture(params=UNPACKABLE)
def unpackable(request, tmp_path):
    return tiny.save_model(tmp_path / "model", request.param, **UNPACKABLE[request.param])


async def test_an_unpackable_model_samples_and_scores_as_the_stock_one(unpackable, configure):
    stock, engine = tiny.stock_model(unpackable), await LocalEngine.open(ModelConfig(model=unpackable))
    for rollout in await engine.sample([1, 2, 3, 4, 5, 6], Sampling(12, 0.6, 0.95, 20), range(3)):
        expected = tiny.stock_logprobs(stock, [1, 2, 3, 4, 5, 6], rollout.token_ids, 0.6)
        assert rollout.logprobs == pytest.approx(expected.tolist(), abs=1e-3)

    trainer = Trainer(configure(policy__model=unpackable), ALONE)
    stats = trainer.step(2, make_groups(stock, 4))
    assert not is_packed(trainer.model)
    assert (stats.updates, stats.sampler_mismatch < 1e-4) == (4, True)


async def test_a_whole_run_with_sliding_windows(configure, engines, tmp_path):
    model = tiny.save_model(tmp_path / "model", "mistral", sliding_window=4)
    config = configure(policy__model=model, judge__model=model, tutor__trigger="none", train__max_lag=0)
    run = await run_to_end(config, engines)
    assert_each_trained_once(run)
    assert max(column(run, "SELECT sampler_mismatch FROM training_steps")) < 1e-4


def test_lora_trains_adapters_against_the_base_model_and_publishes_them_merged(configure, model, tmp_path):
    config = configure(train__lora_rank=4, train__minibatch_prompts=4, train__learning_rate=0.01)
    stock, trainer = tiny.stock_model(model), Trainer(config, ALONE)
    groups = make_groups(stock, 4)
    assert trainer.step(1, groups).kl == 0
    trainer.save(tmp_path)
    resumed = Trainer(config, ALONE)
    resumed.load(tmp_path)

    publisher, folder = Publisher(trainer, config.policy), tmp_path / "merged"
    folder.mkdir()
    publisher.write(publisher.snapshot(1), folder, None)
    merged, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(merged.lm_head.weight, stock.lm_head.weight)
    pairs = [(scored.group.prompt_ids, each.token_ids) for scored in groups for each in scored.group.rollouts]
    drift = torch.cat([tiny.stock_logprobs(stock, *ids, 0.6) - tiny.stock_logprobs(merged, *ids, 0.6) for ids in pairs])

    stats = trainer.step(2, groups)
    assert stats.kl == pytest.approx((drift.expm1() - drift).mean().item(), rel=1e-3)
    assert stats.kl > 0.01
    assert resumed.step(2, groups) == stats


@pytest.mark.parametrize("kind", [None, FakeVllm, FakeSglang])
async def test_lora_reaches_every_engine(configure, engines, start_server, kind):
    servers = on_servers("policy", await start_server(kind)) if kind else {}
    config = configure(
        **servers, train__lora_rank=2, train__max_lag=0, train__learning_rate=0.01, tutor__trigger="none"
    )
    run = await run_to_end(config, engines)
    assert max(column(run, "SELECT sampler_mismatch FROM training_steps")) < 1e-4
    assert column(run, "SELECT kl FROM training_steps WHERE step = 4")[0] > 0.01

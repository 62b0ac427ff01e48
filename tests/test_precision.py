"""Which precision a local model gets, and that the fast kernels give the stock model's answers."""

import pytest
import torch

from streamrl.config import JudgeConfig, ModelConfig
from streamrl.engines.local.cpu_linear import Int8Linear, PackedLinear
from streamrl.engines.local.loading import load_for_inference
from streamrl.learning.ranks import Ranks
from streamrl.learning.trainer import Trainer
from streamrl.modeling import precision
from streamrl.modeling.devices import open_device
from streamrl.modeling.forward import is_packed, next_token_odds
from tests import tiny
from tests.groups import make_groups

CPU, GPU = torch.device("cpu"), torch.device("cuda")
PROMPTS = [[1, 2, 3, 4], [1, 2, 5, 6, 7], [9]]
needs_bf16 = pytest.mark.skipif(not precision.cpu_has_bf16(), reason="this CPU has no bf16")


@pytest.mark.parametrize(
    ("width", "device", "has_bf16", "dtype", "int8"),
    [
        (32, GPU, False, torch.bfloat16, False),
        (32, CPU, True, torch.float32, False),
        (576, CPU, True, torch.bfloat16, False),
        (576, CPU, False, torch.float32, False),
        (2048, GPU, False, torch.bfloat16, False),
        (2048, CPU, True, torch.bfloat16, False),
        (2048, CPU, False, torch.float32, True),
    ],
)
def test_the_rule(monkeypatch, width, device, has_bf16, dtype, int8):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: has_bf16)
    monkeypatch.setattr(precision, "_width", lambda _: width)
    assert (precision.compute_dtype("m", device), precision.judges_in_int8("m", device)) == (dtype, int8)


def distance_from_stock(loaded, folder):
    stock = tiny.stock_model(folder)
    expected = torch.stack([stock(torch.tensor([each])).logits[0, -1].softmax(-1) for each in PROMPTS])
    return (torch.tensor(next_token_odds(loaded, PROMPTS, list(range(tiny.VOCABULARY)))) - expected).abs().sum(1).max()


@pytest.mark.parametrize("kind", [pytest.param(PackedLinear, marks=needs_bf16), Int8Linear])
@pytest.mark.parametrize("family", ["qwen2", "granite"])
def test_a_judge_takes_the_fast_kernels_and_a_policy_keeps_its_weights(monkeypatch, tmp_path, kind, family):
    folder = tiny.save_model(tmp_path, family, initializer_range=0.1)
    monkeypatch.setattr(precision, "_width", lambda _: 2048)
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: kind is PackedLinear)
    device = open_device("cpu", folder)
    judge, policy = (load_for_inference(config(model=folder), device) for config in (JudgeConfig, ModelConfig))
    assert [sum(isinstance(each, kind) for each in loaded.modules()) for loaded in (judge, policy)] == [14, 0]
    assert is_packed(judge)
    assert distance_from_stock(judge, folder) < 0.03


def test_an_outlier_channel_does_not_round_the_others_away():
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(256, 64, bias=False).requires_grad_(False), torch.randn(8, 256)
    inputs[:, 0], linear.weight[:, 0] = 100, 0
    expected = linear(inputs)
    assert (Int8Linear(linear)(inputs) - expected).norm() < 0.15 * expected.norm()


@needs_bf16
def test_bf16_does_not_round_a_judges_logits(monkeypatch, tmp_path):
    folder = tiny.save_model(tmp_path, "qwen2", initializer_range=0.1)
    monkeypatch.setattr(precision, "_width", lambda _: 576)
    judge = load_for_inference(JudgeConfig(model=folder), open_device("cpu", folder))
    head = judge.get_output_embeddings().weight.data
    head[1] = head[0]
    head[1, 0] *= 1.01
    assert all(first != second for first, second in next_token_odds(judge, PROMPTS, [0, 1]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granite", {"logits_scaling": 8}),
        ("cohere", {"logit_scale": 0.25}),
        ("gemma3_text", {"final_logit_softcapping": 1.0, "layer_types": ["full_attention"] * 2}),
    ],
)
def test_scaled_and_capped_logits_stay_on_the_token_tree(tmp_path, family, settings):
    folder = tiny.save_model(tmp_path, family, **settings)
    loaded = load_for_inference(ModelConfig(model=folder), open_device("cpu", folder))
    assert is_packed(loaded)
    assert distance_from_stock(loaded, folder) < 1e-4


@needs_bf16
def test_a_cpu_learner_computes_in_bf16_on_fp32_masters(monkeypatch, configure, model):
    monkeypatch.setattr(precision, "_width", lambda _: 576)
    trainer = Trainer(configure(), Ranks(open_device("cpu", model)))
    assert trainer.step(1, make_groups(tiny.stock_model(model), 4)).updates == 4
    assert {each.dtype for each in trainer.model.parameters()} == {torch.bfloat16}
    assert {each.dtype for each in trainer.masters.weights.values()} == {torch.float32}

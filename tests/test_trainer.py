import math

import pytest
import torch
from msgspec.structs import replace

from streamrl.config import TrainConfig
from streamrl.learning import trainer as trainer_module
from streamrl.learning.batches import make_minibatches
from streamrl.learning.loss import grpo_loss
from streamrl.learning.publishing import Publisher
from streamrl.learning.ranks import Ranks
from streamrl.learning.trainer import Trainer
from streamrl.messages import Group, Rollout, ScoredGroup
from streamrl.modeling.devices import Device
from tests import tiny
from tests.groups import ALONE, make_groups, perturb


@pytest.fixture
def make_trainer(configure):
    return lambda **overrides: Trainer(configure(**overrides), ALONE)


@pytest.fixture
def groups(model):
    return make_groups(tiny.stock_model(model), 8)


@pytest.fixture
def loss_inputs(monkeypatch):
    """The arguments of every call to the loss."""
    calls = []

    def spy(*arguments):
        calls.append([each.detach().clone() for each in arguments[:-1]])
        return grpo_loss(*arguments)

    monkeypatch.setattr(trainer_module, "grpo_loss", spy)
    return calls


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()])


def group_of(lengths, rewards, truncated=()):
    rollouts = [Rollout([7] * n, [-1.0] * n, 0, index in truncated) for index, n in enumerate(lengths)]
    return ScoredGroup(Group([1, 2], rollouts), rewards)


def test_four_updates_on_disjoint_groups_against_frozen_start_logprobs(make_trainer, groups, loss_inputs):
    stats = make_trainer(train__minibatch_prompts=2).step(2, groups)
    assert stats.updates == len(loss_inputs) == 4
    for index, (current, start, _, gap, _) in enumerate(loss_inputs):
        sampled = [p for each in groups[2 * index : 2 * index + 2] for r in each.group.rollouts for p in r.logprobs]
        assert start.tolist() == pytest.approx(sampled, abs=1e-4)
        assert gap.abs().max() < 1e-4
        assert torch.equal(current, start) == (index == 0)


def test_stale_rollouts_get_a_capped_correction(make_trainer, model):
    stale = make_groups(perturb(tiny.stock_model(model), 0.02, 0), 2)
    assert make_trainer().step(3, stale).sampler_mismatch > 0.05
    zeros, gaps = torch.zeros(3), torch.tensor([0.5, 1.5, 9.0]).log()
    losses = grpo_loss(zeros, zeros, zeros, gaps, torch.ones(3), TrainConfig())
    assert losses.loss.tolist() == pytest.approx([-0.5, -1.5, -2.0])


def test_the_mean_is_over_tokens_and_not_over_microbatches(make_trainer, monkeypatch):
    def by_length(current, *rest):
        return replace_loss(grpo_loss(current, *rest), current * 0 + (4 if len(current) == 1 else 0))

    def replace_loss(losses, loss):
        return type(losses)(loss, losses.kl, losses.clipped)

    monkeypatch.setattr(trainer_module, "grpo_loss", by_length)
    assert make_trainer(train__microbatch_tokens=3).step(1, [group_of([1, 3], [0, 100])]).loss == 1.0


@pytest.mark.parametrize("kl", [0, 0.001])
def test_flat_groups_keep_their_place_in_the_denominator(kl):
    groups = [group_of([2, 3], [0, 100]), group_of([10, 10], [50, 50])]
    [minibatch] = make_minibatches(groups, TrainConfig(kl=kl), ALONE)
    assert minibatch.tokens == 25
    assert len(minibatch.parts[0].targets) == (25 if kl else 5)


@pytest.mark.parametrize(("policy", "tokens"), [("train", 100), ("mask", 10)])
def test_masked_and_unjudged_rollouts_leave_the_denominator(make_trainer, policy, tokens):
    group = group_of([10, 90, 40], [100, 0, None], truncated={1})
    assert make_trainer(train__truncated=policy).step(1, [group]).tokens == tokens


def test_an_empty_batch_touches_nothing(make_trainer):
    trainer = make_trainer(train__truncated="mask")
    before = weights(trainer)
    stats = trainer.step(1, [group_of([4, 4], [0, 100], truncated={0, 1})])
    assert torch.equal(weights(trainer), before)
    assert not trainer.optimizer.state
    assert (stats.updates, stats.loss, stats.kl, stats.grad_norm) == (0, 0, 0, 0)


def test_a_final_stop_token_is_trained_though_it_is_the_pad_token():
    rollouts = [Rollout([7, 8, tiny.END_OF_TURN], [-1.0] * 3, 0, False), Rollout([9] * 5, [-1.0] * 5, 0, True)]
    [minibatch] = make_minibatches([ScoredGroup(Group([1], rollouts), [0, 100])], TrainConfig(), ALONE)
    assert minibatch.parts[0].targets.tolist() == [7, 8, tiny.END_OF_TURN, 9, 9, 9, 9, 9]


def test_dropout_is_off_while_layers_are_recomputed(make_trainer, tmp_path, groups):
    noisy = tiny.save_model(tmp_path / "noisy", "gpt2", resid_pdrop=0.1, attn_pdrop=0.1, embd_pdrop=0.1)
    trainer = make_trainer(policy__model=noisy, train__minibatch_prompts=8, train__microbatch_tokens=1)
    passes = []
    trainer.model.transformer.h[0].ln_1.register_forward_hook(lambda _, __, output: passes.append(output))
    stats = trainer.step(1, groups)
    assert (stats.kl, stats.clip_fraction) == pytest.approx((0, 0), abs=1e-12)
    assert passes
    assert all(torch.equal(first, again) for first, again in zip(passes[::2], passes[1::2], strict=True))


def test_small_updates_survive_bf16_compute_and_a_resume(configure, groups, tmp_path):
    device = Device(torch.device("cpu"), torch.bfloat16)
    config = configure(train__weight_decay=0, train__learning_rate=5e-6, train__warmup_steps=0)
    trainer = Trainer(config, Ranks(device))
    assert trainer.step(1, groups[:1]).updates == 1
    trainer.optimizer.state.clear()
    weight = trainer.masters.weights["model.norm.weight"]
    weight.data.fill_(0.02)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        trainer.optimizer.step()
    trainer.save(tmp_path)
    resumed = Trainer(config, Ranks(device))
    resumed.load(tmp_path)

    master = resumed.masters.weights["model.norm.weight"]
    assert 0.02 - master[0].item() == pytest.approx(5e-4, rel=1e-3)
    assert torch.equal(resumed.model.model.norm.weight, master.bfloat16())
    assert {each.dtype for state in resumed.optimizer.state.values() for each in state.values()} == {torch.float32}
    assert {each.dtype for each in Publisher(resumed, config.policy).snapshot(1).weights.values()} == {torch.bfloat16}


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_log_ratios_leave_gradients_finite(sign):
    current = torch.tensor([0.0, -1.0], requires_grad=True)
    far = torch.tensor([200.0 * sign, -1.5])
    losses = grpo_loss(current, far, far, far, torch.tensor([-1.0, 1.0]), TrainConfig())
    losses.loss.sum().backward()
    assert current.grad.isfinite().all()
    assert losses.kl[1].item() == pytest.approx(0.10653, abs=1e-5)


def test_an_update_with_a_broken_gradient_is_skipped(make_trainer, groups):
    trainer = make_trainer()
    before = weights(trainer)
    trainer.model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
    stats = trainer.step(1, groups[:4])
    assert (stats.updates, stats.skipped_updates) == (0, 4)
    assert torch.equal(weights(trainer), before)


@pytest.mark.parametrize("logprobs", [[math.nan, -1.0], [-math.inf, -1.0], [-1.0], []])
def test_a_rollout_needs_one_finite_logprob_a_token(logprobs):
    with pytest.raises(ValueError, match="log-prob"):
        Rollout([1, 2], logprobs, 0, False)


def test_gradients_are_clipped(make_trainer, groups):
    trainer = make_trainer(train__max_grad_norm=0.01)
    assert trainer.step(1, groups[:1]).grad_norm > 0.1
    first_moment = torch.cat([state["exp_avg"].flatten() for state in trainer.optimizer.state.values()])
    assert first_moment.norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)


def test_warm_up_counts_steps(make_trainer, groups):
    trainer = make_trainer(train__warmup_steps=25, train__learning_rate=5e-6)
    assert [trainer.step(n, groups[:4]).learning_rate for n in (1, 10, 25, 26)] == pytest.approx(
        [2e-7, 2e-6, 5e-6, 5e-6]
    )


def test_a_resumed_trainer_continues_bit_for_bit_against_the_same_reference(make_trainer, groups, tmp_path):
    unbroken, resumed = make_trainer(), make_trainer()
    unbroken.step(1, groups[:4])
    unbroken.save(tmp_path)
    resumed.load(tmp_path)
    expected = unbroken.step(2, groups[4:])
    assert resumed.step(2, groups[4:]) == expected
    assert expected.kl > 0
    assert torch.equal(weights(resumed), weights(unbroken))


def test_training_favours_the_better_response(make_trainer, groups):
    trainer, scored = make_trainer(), replace(groups[0], rewards=[100.0, 0, 0, 0])
    [minibatch] = make_minibatches([scored], TrainConfig(), ALONE)
    best = slice(len(scored.group.rollouts[0].token_ids))
    before = trainer.frozen_scores(minibatch.parts[0]).logprobs[best].sum()
    trainer.step(1, [scored])
    assert trainer.frozen_scores(minibatch.parts[0]).logprobs[best].sum() > before


def test_a_skipped_start_of_step_pass_changes_nothing(make_trainer, groups):
    skipping, computing = make_trainer(train__warmup_steps=0), make_trainer(train__warmup_steps=0)
    passes = []
    skipping.model.model.register_forward_hook(lambda *_: passes.append(1))
    fresh, stale = skipping.step(1, groups[:4]), computing.step(2, groups[:4])
    assert len(passes) == 4
    assert (fresh.loss, fresh.grad_norm) == pytest.approx((stale.loss, stale.grad_norm), rel=1e-3)


def test_a_bf16_learner_measures_its_probes_noise(configure, model):
    device = Device(torch.device("cpu"), torch.bfloat16)
    config = configure(policy__engine="vllm", policy__device="cpu")
    probe = Publisher(Trainer(config, Ranks(device)), config.policy).snapshot(0).probe
    rounded = tiny.stock_model(model, torch.bfloat16).float()
    exact = tiny.stock_logprobs(rounded, probe.token_ids[:1], probe.token_ids[1:])
    assert probe.bf16_noise == pytest.approx((exact - torch.tensor(probe.logprobs)).abs().mean().item(), rel=0.2)

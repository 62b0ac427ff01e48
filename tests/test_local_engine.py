import asyncio
import re
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch

from streamrl.config import ModelConfig
from streamrl.config_files import load_config
from streamrl.engines.base import Question, Regex, Sampling
from streamrl.engines.local.engine import LocalEngine
from streamrl.engines.local.guidance import Guides
from streamrl.engines.local.sampling import draw
from streamrl.errors import ContextOverflowError, CutOffError
from streamrl.learning.trainer import Trainer
from streamrl.messages import Group, ScoredGroup
from streamrl.prompts import Revision, Turn
from streamrl.templating import load_templates
from streamrl.tokenizer import load_tokenizer
from streamrl.tutoring import Case, Outcome
from streamrl.tutoring.tutor import Tutor
from tests import tiny
from tests.groups import ALONE

PAPER = Sampling(max_tokens=24, temperature=0.6, top_p=0.95, top_k=20)
HELLO = (Turn("user", "Hello"),)


@pytest.fixture
async def engine(model):
    return await LocalEngine.open(ModelConfig(model=model))


def test_logprobs_are_tempered_and_not_truncated():
    logits = torch.tensor([[2.0, 1.0, 0.0]] * 3)
    tokens, logprobs = draw(logits, Sampling(1, 0.6, 1.0, 0), [0.0, 0.9, 0.999])
    assert tokens == [0, 1, 2]
    assert logprobs == pytest.approx([-0.2026, -1.8692, -3.5359], abs=1e-4)
    _, [logprob] = draw(torch.tensor([[0.6, 0.3, 0.1]]).log(), Sampling(1, 1.0, 1.0, 2), [0.0])
    assert torch.tensor(logprob).exp() == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("top_p", "top_k", "expected"),
    [(1, 0, [500, 300, 150, 50]), (1, 2, [625, 375, 0, 0]), (0.9, 0, [526, 316, 158, 0]), (0.6, 2, [1000, 0, 0, 0])],
)
def test_tokens_follow_the_truncated_distribution(top_p, top_k, expected):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(1000, 4)
    tokens, _ = draw(logits, Sampling(1, 1.0, top_p, top_k), [(n + 0.5) / 1000 for n in range(1000)])
    assert [Counter(tokens)[token] for token in range(4)] == expected


@pytest.mark.parametrize("cache_tokens", [1, 150, 100_000])
async def test_batched_rollouts_match_plain_forward_passes(model, engine, cache_tokens):
    """The model's generation config asks for a repetition penalty, which must be ignored."""
    batching = await LocalEngine.open(ModelConfig(model=model, cache_tokens=cache_tokens))
    requests = [([5, 6, 7] + [n] * n, Sampling(30 - 4 * n, 0.6, 0.95, 20), range(n, n + 3)) for n in range(6)]

    async def staggered(index):
        await asyncio.sleep(0.004 * index)
        return await batching.sample(*requests[index])

    stock = tiny.stock_model(model)
    for request, rollouts in zip(requests, await asyncio.gather(*map(staggered, range(6))), strict=True):
        assert [each.token_ids for each in rollouts] == [each.token_ids for each in await engine.sample(*request)]
        for rollout in rollouts:
            expected = tiny.stock_logprobs(stock, request[0], rollout.token_ids, 0.6)
            assert rollout.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


async def test_concurrent_requests_share_forward_passes_off_the_event_loop(engine):
    threads = []
    engine._model.lm_head.register_forward_hook(lambda *_: threads.append(threading.current_thread()))
    await asyncio.gather(*(engine.sample([n], PAPER, range(4)) for n in range(8)))
    assert len(threads) <= PAPER.max_tokens + 1
    assert threading.current_thread() not in threads


async def test_unchanged_weights_give_a_ratio_of_one_under_the_papers_sampling(engine, configure):
    scored = ScoredGroup(Group([1, 2, 3], await engine.sample([1, 2, 3], PAPER, range(8))), list(map(float, range(8))))
    stats = Trainer(configure(), ALONE).step(1, [scored])
    assert stats.sampler_mismatch < 1e-5
    assert stats.clip_fraction == 0


async def test_either_stop_token_ends_a_rollout(engine):
    rollouts = await engine.sample([1], Sampling(60, 2.0, 1.0, 0), range(64))
    assert {each.token_ids[-1] for each in rollouts if not each.truncated} == {tiny.END_OF_TURN, tiny.END_OF_TEXT}
    assert {len(each.token_ids) for each in rollouts if each.truncated} == {60}


@pytest.mark.parametrize("tied", [True, False])
async def test_it_follows_newer_weights_only(tmp_path, tied):
    old, new = (tiny.save_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=tied) for seed in range(2))
    engine = await LocalEngine.open(ModelConfig(model=old))
    running = asyncio.create_task(engine.sample([1, 2], Sampling(300, 0.01, 1.0, 1), [0]))
    await asyncio.sleep(0.02)
    await engine.follow(2, Path(new))
    await engine.follow(1, Path(old))
    [rollout] = await engine.sample([1, 2], PAPER, [0])

    expected = tiny.stock_logprobs(tiny.stock_model(new), [1, 2], rollout.token_ids, 0.6)
    assert rollout.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert rollout.version == 2
    assert (await running)[0].version == 0


async def test_it_carries_on_after_a_cancelled_request_and_a_failed_one(engine):
    expected = (await engine.sample([1], PAPER, [0]))[0].token_ids
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(engine.sample([1], Sampling(4000, 1.0, 1.0, 0), range(16)), 0.01)
    with pytest.raises(IndexError):
        await engine.sample([10**6], PAPER, [0])
    assert (await engine.sample([1], PAPER, [0]))[0].token_ids == expected


async def test_an_overlong_request_is_refused_whole(engine):
    with pytest.raises(ContextOverflowError):
        await engine.sample([1] * 4090, PAPER, [0])
    long, short = await engine.choose([(Turn("user", "x" * 5000),), HELLO], "01")
    assert isinstance(long, ContextOverflowError)
    assert 0 < sum(short) < 1


async def test_choices_take_one_forward_pass_and_match_separate_ones(model, engine):
    passes = []
    engine._model.model.register_forward_hook(lambda _, __, output: passes.append(output.last_hidden_state.shape[1]))
    cases = [(Turn("user", f"{'preamble ' * 20}{answer * 30} {criterion}"),) for answer in "xy" for criterion in "pqr"]
    actual = await engine.choose(cases, "0123456789")

    tokenizer, stock = load_tokenizer(model), tiny.stock_model(model)
    prompts = [tokenizer.encode_chat(case, think=False) for case in cases]
    expected = [stock(torch.tensor([ids])).logits[0, -1].softmax(-1)[tokenizer.encode("0123456789")] for ids in prompts]
    torch.testing.assert_close(torch.tensor(actual), torch.stack(expected).detach(), atol=0, rtol=1e-4)
    assert len(passes) == 1
    assert passes[0] < sum(map(len, prompts)) / 3


async def test_a_reply_keeps_its_form_or_fails(engine):
    form = Regex("[a-c]{30}!")
    assert re.fullmatch(form.pattern, await engine.answer(Question(HELLO, form, Sampling(40, 1, 1, 0), False, 0)))
    with pytest.raises(CutOffError, match="cut off") as cut:
        await engine.answer(Question(HELLO, form, Sampling(5, 1, 1, 0), False, 0))
    assert re.fullmatch("[a-c]{5,10}", cut.value.answer)


def test_the_form_binds_only_after_thinking(model):
    tokenizer = load_tokenizer(model)
    guides, form = Guides(tokenizer, tiny.VOCABULARY), Regex("\n?yes")

    def allowed(guide):
        logits = torch.zeros(tiny.VOCABULARY)
        guide.restrict(logits)
        return set(logits.isfinite().nonzero().flatten().tolist())

    openings = set(tokenizer.encode("y\n"))
    assert allowed(guides.start(form, [1], think=False)) == openings
    chooses = guides.start(form, [1], think=True)
    assert allowed(chooses) == openings | {tiny.THINK}
    chooses.advance(tiny.THINK)
    for guide in (chooses, guides.start(form, [1, tiny.THINK], think=True)):
        guide.advance(40)
        assert len(allowed(guide)) == tiny.VOCABULARY
        guide.advance(tiny.END_THINK)
        assert allowed(guide) == openings


@pytest.mark.slow
async def test_a_real_small_model_fills_the_tutors_forms(engines):
    def tutor(*overrides):
        config = load_config("smoke", ["tutor.reason_chars=40", "writer.max_criteria=2", *overrides])
        return Tutor(config, load_templates(), engines)

    messages = (Turn("user", "Give one tip on sleep."),)
    rubric = await tutor().write_rubric(messages, 0)
    case = Case(Revision("p", 0, messages, rubric), ["Nap less.", "Dim the lights."])
    checked = tutor("tutor.trigger=always", "tutor.edit=append_checked")
    by_pair, by_check = await asyncio.gather(tutor().examine(case), checked.examine(case))
    assert by_pair.outcome is not Outcome.FAILED, by_pair.reason
    assert by_check.outcome in (Outcome.MODIFIED, Outcome.REFUSED), by_check.reason

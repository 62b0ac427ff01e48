"""The policy on vLLM and SGLang: exact sampling, and weight updates that are proven."""

import asyncio
import math

import pytest
import torch
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from streamrl.cli.serving import release_servers
from streamrl.engines.base import Sampling
from streamrl.engines.remote.sglang import ADMIN_KEY
from streamrl.engines.remote.vllm import temper
from streamrl.errors import ContextOverflowError, RunFailedError
from streamrl.learning.batches import Branch, MicroBatch
from streamrl.learning.publishing import Publisher
from streamrl.learning.trainer import Trainer
from streamrl.modeling.weights import read_weights
from streamrl.probes import Probe, ProbeError
from tests import tiny
from tests.conftest import on_servers
from tests.fake_servers import HANG, FakeSglang, FakeVllm, error, well_formed
from tests.groups import ALONE, perturb
from tests.pipeline import assert_each_trained_once, column, run_to_end, until

PAPER = Sampling(max_tokens=12, temperature=0.6, top_p=0.95, top_k=20)
PROMPT = [1, 2, 3]


@pytest.fixture(params=[FakeVllm, FakeSglang])
def kind(request):
    return request.param


class Policy:
    """A trainer that publishes versions to a sampler."""

    def __init__(self, config, engines, folder):
        self.config, self.engines, self.folder = config, engines, folder
        self.trainer = Trainer(config, ALONE)
        self.publisher = Publisher(self.trainer, config.policy)

    async def new_sampler(self):
        return await self.engines.sampler(self.config.policy, "run", self.folder)

    def publish(self, version, change=0.02):
        folder = self.folder / str(version)
        folder.mkdir()
        perturb(self.trainer.model, change if version else 0, version)
        self.publisher.write(self.publisher.snapshot(version), folder, self.folder / str(version - 1))
        return version, folder

    def gap(self, rollouts):
        batch = MicroBatch([Branch(PROMPT, rollout, 0) for rollout in rollouts], torch.device("cpu"))
        scores = self.trainer.frozen_scores(batch)
        return (scores.like_sampler - batch.sampler_logprobs).abs().max().item()


@pytest.fixture
def serve(configure, engines, tmp_path):
    async def open_policy(*servers, **overrides):
        policy = Policy(configure(**on_servers("policy", *servers), **overrides), engines, tmp_path)
        sampler = await policy.new_sampler()
        await sampler.follow(*policy.publish(0))
        return policy, sampler

    return open_policy


@pytest.mark.parametrize("sampling", [PAPER, Sampling(12, 1.0, 0.9, 5), Sampling(12, 1.5, 1.0, 0)])
async def test_the_ratio_is_one_for_unchanged_weights(kind, start_server, serve, sampling):
    policy, sampler = await serve(await start_server(kind), sampling__temperature=sampling.temperature)
    rollouts = await sampler.sample(PROMPT, sampling, range(4))
    assert policy.gap(rollouts) < 1e-4
    assert len({tuple(rollout.token_ids) for rollout in rollouts}) == 4


@given(st.lists(st.floats(-30, 0), min_size=1, max_size=20), st.integers(0, 19), st.floats(0.05, 1))
def test_tempering_renormalises_over_a_set_that_holds_the_sampled_token(raw, pick, top_p):
    token = pick % len(raw)
    [logprob], kept = temper(
        [token], [{f"token_id:{i}": value for i, value in enumerate(raw)}], Sampling(1, 0.6, top_p, 20)
    )
    assert token in kept.ids
    assert logprob == pytest.approx(
        raw[token] / 0.6 - math.log(sum(math.exp(raw[i] / 0.6) for i in kept.ids)), abs=1e-9
    )


@pytest.mark.parametrize("tied", [True, False])
async def test_there_and_back_when_only_the_embedding_changes(kind, start_server, serve, tmp_path, tied):
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=tied)
    server = await start_server(kind, model=model)
    if kind is FakeVllm:  # As `streamrl serve` starts it.
        server.model.lm_head.weight = torch.nn.Parameter(server.model.lm_head.weight.detach().clone())
    policy, sampler = await serve(server, policy__model=model)
    for version in (1, 2):
        if version == 1:
            perturb(policy.trainer.model.get_input_embeddings(), 0.1, 0)
        else:
            read_weights(policy.trainer.model, tmp_path / "0")
        await sampler.follow(*policy.publish(version, change=0))
        rollouts = await sampler.sample(PROMPT, PAPER, [0])
        assert (rollouts[0].version, policy.gap(rollouts) < 1e-4) == (version, True)


@pytest.mark.parametrize("fault", ["old head", "no load"])
async def test_an_update_that_answers_200_and_is_wrong_stops_the_run(start_server, serve, fault):
    server = await start_server(FakeVllm, keeps_head=fault == "old head")
    policy, sampler = await serve(server)
    if fault == "no load":
        server.load = lambda _: None
    with pytest.raises(RunFailedError, match=r"did not take up version 1.*streamrl serve policy"):
        await sampler.follow(*policy.publish(1))
    with pytest.raises(RunFailedError):
        await sampler.sample(PROMPT, PAPER, [0])


async def test_a_bf16_server_passes_on_real_updates_and_tiny_ones(kind, start_server, serve):
    policy, sampler = await serve(await start_server(kind, dtype=torch.bfloat16))
    for version, change in enumerate([1e-6, 1e-4, 0.02, 1e-6], 1):
        await sampler.follow(*policy.publish(version, change))
    assert (await sampler.sample(PROMPT, PAPER, [0]))[0].version == 4


def test_a_probe_tells_near_neighbours_from_stale_weights():
    probe = Probe(7, [1, 2, 3], [-1.0, -2.0], False, 0.02, {0: [-1.06, -2.06], 6: [-1.001, -2.001]})
    assert probe.check([-1.01, -1.99], fp32=False) is False
    assert Probe(7, [1, 2, 3], [-1.0, -2.0], False, 0.02, {6: [-2.0, -3.0]}).check([-1.01, -1.99], fp32=False) is True
    with pytest.raises(ProbeError, match="version 0"):
        probe.check([-1.055, -2.065], fp32=False)
    for observed in ([-0.5, -1.5], [math.nan, -2.0], []):
        with pytest.raises(ProbeError, match="noise"):
            probe.check(observed, fp32=False)


async def test_running_rollouts_continue_and_new_ones_get_a_new_cache(kind, start_server, serve):
    server = await start_server(kind)
    policy, sampler = await serve(server)
    version = policy.publish(1)
    server.delay, earlier = 0.03, len(server.requests)
    running = asyncio.create_task(sampler.sample(PROMPT, PAPER, range(8)))
    await until(lambda: server.open == 8)
    await sampler.follow(*version)

    assert {rollout.version for rollout in await running} == {0}
    assert len(server.requests) == earlier + 8 + 1
    await sampler.sample(PROMPT, PAPER, [0])
    assert server.salts[server.requests[-1]["cache_salt"]] == len(server.loads)


async def test_of_several_workers_exactly_one_updates_a_server(kind, start_server, serve):
    server = await start_server(kind)
    policy, first = await serve(server)
    samplers, version = [first, await policy.new_sampler(), await policy.new_sampler()], policy.publish(1)
    await asyncio.gather(*(sampler.follow(*version) for sampler in samplers))
    assert server.loads == ["0", "1"]


@pytest.mark.parametrize("when", ["between groups", "during a group", "and another worker repairs it"])
async def test_a_restart_on_base_weights_is_noticed(kind, start_server, serve, when):
    server = await start_server(kind)
    policy, sampler = await serve(server)
    version = policy.publish(1)
    await sampler.follow(*version)
    server.delay = 0.02
    if when == "between groups":
        server.boot()
    sampling = asyncio.create_task(sampler.sample(PROMPT, PAPER, range(2)))
    if when != "between groups":
        await until(lambda: server.open == 2)
        server.boot()
        await asyncio.sleep(0.08)
    if when == "and another worker repairs it":
        await (await policy.new_sampler()).follow(*version)
    rollouts = await sampling
    assert (rollouts[0].version, policy.gap(rollouts) < 1e-4) == (1, True)


async def test_aborts_hangs_and_bad_replies_never_become_rollouts(kind, start_server, serve):
    server = await start_server(kind)
    policy, sampler = await serve(server, policy__request_seconds=1)
    logprobs = {"token_logprobs": [-1.0], "top_logprobs": [{"token_id:5": -1.0}]}
    aborted = {"choices": [{"token_ids": [5], "finish_reason": "abort", "logprobs": logprobs}], "output_ids": [5]}
    aborted["meta_info"] = {"finish_reason": {"type": "abort"}, "output_token_logprobs": [[-1.0, 5, None]]}
    no_ids = {"choices": [{"text": "hi", "finish_reason": "stop"}], "meta_info": {"finish_reason": {"type": "stop"}}}
    server.script = [web.json_response(aborted), HANG, error(503, "paused"), web.json_response(no_ids)]
    assert policy.gap(await sampler.sample(PROMPT, PAPER, [0])) < 1e-4
    assert not server.script


async def test_a_dead_replica_leaves_and_rejoins_up_to_date(kind, start_server, serve):
    servers = [await start_server(kind), await start_server(kind)]
    policy, sampler = await serve(*servers)
    await servers[1].stop()
    await sampler.follow(*policy.publish(1))
    assert (await sampler.sample(PROMPT, PAPER, [0]))[0].version == 1

    servers[1].boot()
    await servers[1].start()
    async with asyncio.timeout(20):
        while servers[1].loads != ["0", "1"]:
            for rollouts in await asyncio.gather(*(sampler.sample(PROMPT, PAPER, [seed]) for seed in range(2))):
                assert policy.gap(rollouts) < 1e-4


async def test_a_context_that_is_too_short_is_never_a_truncation(kind, start_server, serve):
    _, sampler = await serve(await start_server(kind, context=400))
    with pytest.raises(ContextOverflowError):
        await sampler.sample([7] * 398, PAPER, [0])


async def test_a_wrongly_started_server_is_refused(start_server, serve):
    processed = await start_server(FakeVllm)
    processed.logprobs_mode = "processed_logprobs"
    with pytest.raises(RunFailedError, match="--logprobs-mode raw_logprobs"):
        await serve(processed)


async def test_a_missing_admin_key_is_named(start_server, serve, monkeypatch):
    server = await start_server(FakeSglang)
    monkeypatch.delenv(ADMIN_KEY)
    with pytest.raises(RunFailedError, match=ADMIN_KEY):
        await serve(server)


async def test_a_whole_run_on_servers(kind, start_server, configure, engines):
    policy, advisor = await start_server(kind), await start_server(kind)
    advisor.reply = well_formed
    config = configure(**on_servers("policy", policy), **on_servers("judge", advisor), train__max_lag=0)
    run = await run_to_end(config, engines)
    assert_each_trained_once(run)
    assert max(column(run, "SELECT sampler_mismatch FROM training_steps")) < 1e-4
    assert column(run, "SELECT DISTINCT outcome FROM tutor_examinations") == ["declined"]
    assert len(policy.loads) == len(set(policy.loads)) >= 4


async def test_a_server_is_one_runs_until_it_is_released(kind, start_server, serve, engines, tmp_path):
    policy, _ = await serve(await start_server(kind))
    other = await engines.sampler(policy.config.policy, "other", tmp_path)
    with pytest.raises(RunFailedError, match="holds the weights of the run run"):
        await other.follow(*policy.publish(1))
    await release_servers(policy.config, "run")
    assert (await other.sample(PROMPT, PAPER, [0]))[0].version == 1

"""All five workers, with a real learner, store and bus. Most tests script the engines."""

import asyncio
import random

import pytest
import torch
from safetensors.torch import load_file

from streamrl.bus.memory import MemoryBus
from streamrl.engines.pool import Engines
from streamrl.errors import RunFailedError
from streamrl.learning.trainer import Trainer
from streamrl.messages import Role
from streamrl.modeling.weights import named_weights
from streamrl.store import training
from streamrl.tokenizer import load_tokenizer
from streamrl.workers import scheduler, worker
from streamrl.workers.run import open_run
from tests.conftest import heldout_rows, prompt_rows, write_rows
from tests.fakes import ScriptedAdvisor, ScriptedEngines, ScriptedSampler, plausible_reply
from tests.groups import ALONE
from tests.pipeline import assert_each_trained_once, column, query, run_to_end, until


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(scheduler, "RESEND_SECONDS", 0.2)


@pytest.fixture(params=["memory and sqlite", "nats and postgresql"])
def anywhere(request, configure, nats, postgres):
    servers = {"bus__url": nats.url, "store__url": postgres.new_database()} if "nats" in request.param else {}
    return lambda **overrides: configure(**servers, **overrides)


def sampler_that(model, prompt, act):
    async def before(prompt_ids):
        if prompt in load_tokenizer(model).decode(prompt_ids):
            await act()

    return ScriptedSampler(before)


async def test_real_engines_from_rubrics_to_heldout_rewards(anywhere, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(2, rubric=None) + prompt_rows(4)[2:])
    heldout = write_rows(tmp_path / "heldout.jsonl", [{"id": "p0", "prompt": "Unseen."}])
    run = await run_to_end(anywhere(data__heldout=heldout, train__max_lag=0, judge__kind="reasoning"), Engines())

    assert_each_trained_once(run)
    assert query(run, "SELECT round, examined, failed FROM tutor_rounds ORDER BY round") == [(1, 4, 0), (2, 4, 0)]
    assert query(run, "SELECT version, scored FROM heldout_rewards ORDER BY version") == [(0, 1), (2, 1)]
    assert column(run, "SELECT policy_version - step FROM jobs WHERE purpose = 'evaluate'") == [0, 0]
    assert max(column(run, "SELECT sampler_mismatch FROM training_steps")) < 1e-4
    assert column(run, "SELECT updates FROM training_steps") == [4, 4]


async def test_each_turn_trains_on_the_revision_made_for_it(anywhere):
    run = await run_to_end(anywhere(train__epochs=3))
    assert_each_trained_once(run)
    assert column(run, "SELECT DISTINCT revision - epoch FROM trained_groups") == [0]
    assert column(run, "SELECT DISTINCT visits FROM prompt_lineage WHERE revision > 0") == [1]
    assert set(query(run, "SELECT revision, max(position) FROM criterion_scores GROUP BY 1")) == {
        (1, 1),
        (2, 2),
        (3, 3),
    }


@pytest.mark.parametrize("lag", [0, 1, 4])
async def test_the_lag_bound_holds_with_a_short_last_step(configure, tmp_path, lag):
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(33))
    heldout = write_rows(tmp_path / "heldout.jsonl", heldout_rows(2))
    config = configure(train__batch_prompts=32, train__minibatch_prompts=8, train__max_lag=lag, data__heldout=heldout)
    run = await run_to_end(config)
    assert_each_trained_once(run)
    assert column(run, "SELECT trained_groups FROM training_steps ORDER BY step") == [32, 1, 32, 1]
    assert min(lag, 1) <= column(run, "SELECT max(lag) FROM trained_groups")[0] <= lag
    assert column(run, "SELECT version FROM heldout_rewards ORDER BY version") == [0, 4]


async def test_a_run_of_flat_groups_finishes(configure):
    engines = ScriptedEngines(advisor=ScriptedAdvisor(lambda _: "100"))
    run = await run_to_end(configure(judge__kind="reasoning", tutor__trigger="none"), engines)
    assert_each_trained_once(run)
    assert set(query(run, "SELECT flat_fraction, reward_variance FROM training_steps")) == {(1, 0)}


async def test_slow_prompts_are_trained_like_the_rest(configure, model, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(10))
    sampler = sampler_that(model, "Prompt 3.", lambda: asyncio.sleep(0.7))
    run = await run_to_end(configure(train__batch_prompts=2, tutor__trigger="none"), ScriptedEngines(sampler))
    assert_each_trained_once(run)
    assert column(run, "SELECT max(lag) FROM trained_groups")[0] <= 2


@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_a_job_that_always_fails_is_dropped_with_its_reason(anywhere, model, fault):
    async def fail():
        await asyncio.sleep(0 if fault == "raises" else 3600)
        raise ValueError("broken logits")

    config = anywhere(train__epochs=1, run__job_seconds=1, run__job_attempts=2)
    run = await run_to_end(config, ScriptedEngines(sampler_that(model, "Prompt 3.", fail)))
    assert_each_trained_once(run, dropped=1)
    reason = "rollout: broken logits" if fault == "raises" else "rollout: run.job_seconds passed"
    assert set(query(run, "SELECT prompt_id, attempts, reason FROM jobs WHERE stage = 'dropped'")) == {
        ("p3", 2, reason)
    }
    assert query(run, "SELECT prompt_id, reason FROM tutor_examinations WHERE outcome = 'failed'") == [("p3", reason)]


async def test_training_starts_before_every_rubric_exists(configure, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(8, rubric=None))
    config = configure(train__batch_prompts=1, train__epochs=1, tutor__trigger="none")
    advisor = ScriptedAdvisor(lambda q: "junk" if "Prompt 3." in q.messages[0].content else plausible_reply(q))
    run = await run_to_end(config, ScriptedEngines(advisor=advisor))
    assert_each_trained_once(run, dropped=1)
    assert column(run, "SELECT max(created_at) FROM prompt_revisions") > column(
        run, "SELECT min(created_at) FROM steps"
    )


@pytest.mark.parametrize("broken", ["judge", "rubric", "sampler"])
async def test_an_outage_stops_the_run_and_a_resume_loses_nothing(configure, model, tmp_path, broken):
    async def fail():
        raise RuntimeError("Error 500")

    write_rows(tmp_path / "prompts.jsonl", prompt_rows(8, rubric=None) if broken == "rubric" else prompt_rows(8))
    heldout = write_rows(tmp_path / "heldout.jsonl", heldout_rows(1))
    config = configure(judge__kind="reasoning", tutor__trigger="none", data__heldout=heldout)
    sampler = sampler_that(model, "", fail) if broken == "sampler" else None
    with pytest.raises(RunFailedError, match=r"4 of step 1's 4 groups failed.*(Error 500|rubric is not valid)"):
        await run_to_end(config, ScriptedEngines(sampler, ScriptedAdvisor(lambda _: "Error 500")))
    run = await run_to_end(config)
    assert_each_trained_once(run)
    assert column(run, "SELECT scored FROM heldout_rewards") == [1, 1]


async def test_time_spent_behind_other_jobs_is_not_held_against_a_job(configure, model):
    finishes = iter(range(8, 0, -1))

    async def one_at_a_time():
        # The first to arrive is the last to be served.
        await asyncio.sleep(0.4 * next(finishes))

    config = configure(run__job_seconds=2, run__job_attempts=1, tutor__trigger="none", train__epochs=1)
    assert_each_trained_once(await run_to_end(config, ScriptedEngines(sampler_that(model, "", one_at_a_time))))


async def test_a_run_in_which_every_rollout_is_masked_stops(configure):
    with pytest.raises(RunFailedError, match="every rollout is truncated"):
        await run_to_end(configure(train__truncated="mask", sampling__max_tokens=1, tutor__trigger="none"), Engines())


@pytest.mark.parametrize("missing", list(Role))
async def test_a_stalled_run_names_the_missing_worker(configure, missing):
    with pytest.raises(RunFailedError, match=f"waiting for its {missing} worker"):
        await run_to_end(configure(run__stall_seconds=1), roles=[role for role in Role if role is not missing])


async def test_seeds_differ_within_and_between_groups_and_repeat_with_the_run(configure):
    samplers = ScriptedSampler(), ScriptedSampler()
    for number, sampler in enumerate(samplers):
        config = configure(run__dir=f"{configure().run.dir}{number}")
        await run_to_end(config, ScriptedEngines(sampler))
    first, second = (sorted(seed for *_, seeds in sampler.requests for seed in seeds) for sampler in samplers)
    assert first == second
    assert len(set(first)) == len(first) == 16 * (4 + 2)


async def test_the_learner_gets_the_sampled_ids_and_the_judge_no_thinking(configure, model, monkeypatch):
    tokenizer = load_tokenizer(model)
    ids = [*tokenizer.encode("<think>secret</think>a"), *tokenizer.encode("b")]
    assert tokenizer.encode(tokenizer.decode(ids)) != ids

    class Thinker(ScriptedSampler):
        async def sample(self, *arguments):
            return [type(each)(ids, [-1.0] * len(ids), 0, False) for each in await super().sample(*arguments)]

    engines, config = ScriptedEngines(Thinker()), configure(judge__kind="reasoning", train__max_steps=1)
    trained, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, n, groups: trained.extend(groups) or step(self, n, groups))
    await run_to_end(config, engines)
    assert {tuple(each.token_ids) for scored in trained for each in scored.group.rollouts} == {tuple(ids)}
    assert not any("secret" in question.messages[0].content for question in engines.frozen.questions)


async def test_lost_and_repeated_messages_change_nothing(configure):
    class Unreliable(MemoryBus):
        draw = random.Random(0)

        async def put(self, role, job):
            for _ in range(self.draw.choice([0, 1, 2])):
                self._queues[role].waiting.put_nowait(job)

        async def announce(self, weights):
            return

    run = await run_to_end(configure(), bus=Unreliable())
    assert_each_trained_once(run)
    assert column(run, "SELECT count(*) FROM prompt_lineage") == [8 * 3]


async def test_an_interrupted_run_ends_with_the_weights_of_its_batch_log(anywhere, monkeypatch):
    config = anywhere(train__epochs=4, train__checkpoint_every=3, bus__ack_seconds=1)
    run, batches, read_batch = open_run(config), {}, training.batch

    def remember(tx, step):
        groups = read_batch(tx, step)
        assert batches.setdefault(step, groups) == groups
        return groups

    monkeypatch.setattr(training, "batch", remember)
    for stop_at in (1, 5):
        working = asyncio.create_task(run_to_end(config))
        await until(lambda step=stop_at: column(run, f"SELECT step FROM steps WHERE step = {step}"))
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)
    assert_each_trained_once(await run_to_end(config))

    unbroken = Trainer(config, ALONE)
    for step in range(1, 9):
        unbroken.step(step, batches[step])
    [latest] = await run.store.read(training.published, 1)
    published = load_file(run.folder.weights.path / latest.folder / "model.safetensors")
    assert all(torch.equal(published[name], tensor) for name, tensor in named_weights(unbroken.model).items())


async def test_a_finished_run_continues_when_its_epochs_are_raised(configure):
    await run_to_end(configure(train__epochs=1))
    idle = ScriptedEngines()
    await run_to_end(configure(train__epochs=1), idle)
    assert not idle.policy.requests
    run = await run_to_end(configure(train__epochs=5, train__checkpoint_every=2, train__keep_snapshots=3))
    assert_each_trained_once(run)
    assert (len(list(run.folder.checkpoints.path.iterdir())), len(list(run.folder.weights.path.iterdir()))) == (2, 5)
    assert column(run, "SELECT DISTINCT step FROM token_payloads ORDER BY step") == [9, 10]
    assert column(run, "SELECT count(*) FROM responses") == [40 * (4 + 2)]

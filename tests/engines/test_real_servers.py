"""The paper preset on real vLLM and SGLang servers. Run by `make test-engines`."""

import asyncio
import json
import os
from pathlib import Path

import psutil
import pytest

from streamrl.cli import serving
from streamrl.config_files import PRESETS, load_config
from streamrl.engines.base import Sampling
from streamrl.engines.pool import token_servers
from streamrl.learning.publishing import Publisher
from streamrl.learning.trainer import Trainer
from streamrl.prompts import Turn
from streamrl.rewards.judges import grade, make_judge
from streamrl.rewards.rubrics import Criterion
from streamrl.templating import load_templates
from streamrl.tokenizer import load_tokenizer
from tests.commands import ask_sqlite, report, started, streamrl
from tests.conftest import SMALL_MODEL
from tests.groups import ALONE, perturb
from tests.servers import free_port, wait_until

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(params=["vllm", "sglang"])
def settings(request, tmp_path):
    engine = request.param
    places = {"run__dir": tmp_path / "run", f"servers__{engine}": Path(os.environ["ENGINES"], engine).resolve()}
    for role in ("policy", "judge"):
        places |= {f"{role}__model": SMALL_MODEL, f"{role}__engine": engine, f"{role}__device": "cpu"}
        places |= {f"{role}__port": free_port(), f"{role}__cache_tokens": 16384}
    sizes = {"data__limit": 3, "data__max_prompt_tokens": 256, "sampling__group_size": 2, "sampling__max_tokens": 16}
    sizes |= {"train__epochs": 2, "train__batch_prompts": 2, "train__minibatch_prompts": 1, "train__max_lag": 0}
    sizes |= {"judge__max_tokens": 64, "judge__reason_chars": 30, "tutor__max_tokens": 400, "tutor__reason_chars": 30}
    return places | sizes | {"train__device": "cpu", "data__path": PRESETS["paper"].parent / "data/prompts.jsonl"}


def test_doctor_passes(settings):
    findings = json.loads(streamrl("doctor", "paper", "--json", **settings).stdout)["findings"]
    print(*findings, sep="\n")
    assert [finding["status"] for finding in findings] == ["ok"] * 12


def test_up_trains_through_a_restart_of_the_policy_server(settings):
    run, port = settings["run__dir"], str(settings["policy__port"])
    with started("up", "paper", **settings) as process:
        wait_until(lambda: ask_sqlite(run, "SELECT 1 FROM steps") or process.poll() is not None, 900, every=0.2)
        assert process.poll() is None, process.stdout.read()
        [server] = [child for child in psutil.Process(process.pid).children() if port in child.cmdline()]
        server.kill()
        family = psutil.Process(process.pid).children(recursive=True)
        output = process.communicate()[0]
        print(output)
        assert process.returncode == 0
    assert "policy-server-1" in output
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family), 10)

    ledger = report("status", run)["ledger"]
    assert (ledger["trained"], ledger["balanced"]) == (6, True)
    mismatches = ask_sqlite(run, "SELECT sampler_mismatch FROM training_steps")
    print("sampler mismatch:", mismatches)
    assert max(mismatches)[0] < 1e-3
    assert ask_sqlite(run, "SELECT sum(examined), sum(failed) FROM tutor_rounds") == [(6, 0)]
    assert ask_sqlite(run, "SELECT count(*) FROM criterion_scores WHERE failure IS NOT NULL") == [(0,)]


async def test_an_update_in_flight_and_the_logit_judge(settings, engines, tmp_path):
    """One server plays both parts, as judge first, while it still has the starting weights."""
    settings |= {"judge__engine": "local", "judge__kind": "logit", "sampling__max_tokens": 256}
    overrides = [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
    config = load_config("paper", overrides)
    trainer = Trainer(config, ALONE)
    publisher = Publisher(trainer, config.policy)

    def publish(version):
        (tmp_path / str(version)).mkdir()
        perturb(trainer.model, 0.01 * version, version)
        publisher.write(publisher.snapshot(version), tmp_path / str(version), tmp_path / str(version - 1))
        return version, tmp_path / str(version)

    async def judged_by(advisor):
        rubric = Criterion("Is it kind?", 1), Criterion("Is it long?", 1)
        judge = make_judge(advisor, config.judge, load_templates())
        verdicts = await grade(judge, (Turn("user", "Greet me."),), rubric, ["Hello!", "Go away."], 0)
        return [verdict.score for row in verdicts for verdict in row]

    async def check():
        on_server = await judged_by(await engines.advisor(config.policy))
        assert on_server == pytest.approx(await judged_by(await engines.advisor(config.judge)), abs=0.05)

        sampler, first, second = await engines.sampler(config.policy, "run", tmp_path), publish(0), publish(1)
        await sampler.follow(*first)
        story = (Turn("user", "Write a long story about a harbour. " * 20),)
        prompt = load_tokenizer(SMALL_MODEL).encode_chat(story, think=False)
        running = asyncio.create_task(sampler.sample(prompt, Sampling(100, 0.6, 0.95, 20), range(2)))
        await asyncio.sleep(4)
        assert not running.done()
        await sampler.follow(*second)
        assert {rollout.version for rollout in await running} == {0}

        [rollout] = await sampler.sample(prompt, Sampling(8, 1.0, 1.0, 0), [0])
        [server] = token_servers(config.policy)
        uncached = await server.prompt_logprobs(prompt + rollout.token_ids, salt="fresh")
        await server.aclose()
        assert rollout.logprobs == pytest.approx(uncached[-len(rollout.token_ids) :], abs=2e-3)

    await serving.with_servers(config, check())

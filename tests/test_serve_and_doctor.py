import asyncio
import json
import shlex
import socket

import pytest
from safetensors.torch import load_file

from streamrl.cli import serving
from streamrl.cli.doctor import Doctor
from streamrl.config_files import load_config
from streamrl.engines.remote.launch import launches, server_command
from streamrl.errors import FatalError
from tests.commands import streamrl
from tests.conftest import on_servers
from tests.fake_servers import FakeSglang, FakeVllm, error, well_formed
from tests.servers import free_port

SMALL = {"data__max_prompt_tokens": 200, "judge__max_tokens": 200, "tutor__max_tokens": 900}


def paper(model, *overrides):
    return load_config("paper", ["data.path=x", f"policy.model={model}", f"judge.model={model}", *overrides])


def test_the_paper_preset_fills_four_gpus_and_the_tutor_shares_the_judges(model):
    config = paper(model)
    assert [(each.role, each.gpus, each.port) for each in launches(config)] == [
        ("policy", [1], 8100),
        ("judge", [2], 8200),
        ("judge", [3], 8201),
    ]
    assert (config.train.device, config.tutor.engine, config.tutor.port) == ("cuda:0", "vllm", 8200)
    assert len(launches(paper(model, "tutor.device=cuda:4"))) == 4
    with pytest.raises(FatalError, match=r"share GPU 1 with the policy's; change judge\.device"):
        paper(model, "judge.device=cuda:1")
    with pytest.raises(FatalError, match="cannot share a server"):
        paper(model, "policy.urls=http://127.0.0.1:8200/v1")
    with pytest.raises(FatalError, match=r"change judge\.port"):
        paper(model, "judge.port=8100")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_server_commands(model, monkeypatch, engine):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    config = paper(model, f"policy.engine={engine}", f"judge.engine={engine}", "judge.device=cuda:2+3")
    (policy, policy_env), (judge, judge_env) = (
        server_command(config, each, model, "127.0.0.1") for each in launches(config)
    )
    assert (policy_env["CUDA_VISIBLE_DEVICES"], judge_env["CUDA_VISIBLE_DEVICES"]) == ("5", "6,7")
    assert "--reasoning-parser" in judge
    assert "VLLM_SERVER_DEV_MODE" not in judge_env
    ignores_defaults = "--generation-config vllm" if engine == "vllm" else "--sampling-defaults openai"
    assert all(ignores_defaults in " ".join(command) for command in (policy, judge))


def test_serve_prints_a_loopback_command_for_an_untied_copy(config_file, monkeypatch):
    monkeypatch.setenv("STREAMRL_SERVER_KEY", "sk-secret")
    line = streamrl("serve", "policy", config_file, "--print", policy__engine="vllm", policy__device="cpu").stdout
    words = shlex.split(line)
    copy = config_file.parent / words[words.index("serve") + 1]
    assert "--host 127.0.0.1" in line
    assert "sk-secret" not in line
    assert json.loads((copy / "config.json").read_text())["tie_word_embeddings"] is False
    assert {name for file in copy.glob("*.safetensors") for name in load_file(file)} > {"lm_head.weight"}


async def test_servers_are_checked_before_anything_loads(configure, tmp_path):
    with pytest.raises(FatalError, match=r"cannot reach http://127\.0\.0\.1.*judge\.urls"):
        await serving.check_servers(configure(judge__engine="openai", judge__urls=f"http://127.0.0.1:{free_port()}"))
    with pytest.raises(FatalError, match=r"vllm is not installed.*servers\.vllm"):
        await serving.check_servers(configure(policy__engine="vllm", policy__device="cpu", servers__vllm=tmp_path))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(FatalError, match="in use"):
        config = configure(
            policy__engine="vllm", policy__device="cpu", servers__vllm=tmp_path, policy__port=taken.getsockname()[1]
        )
        await serving.check_servers(config)


async def failures(config):
    doctor = Doctor(config, quiet=True)
    await doctor.examine()
    return {finding.check: finding.detail for finding in doctor.findings if finding.status != "ok"}


@pytest.mark.parametrize("kind", [FakeVllm, FakeSglang])
async def test_doctor_passes_healthy_servers_twice_and_leaves_no_run(kind, start_server, configure, tmp_path):
    policy, advisor = await start_server(kind), await start_server(kind)
    advisor.reply = well_formed
    config = configure(**on_servers("policy", policy), **on_servers("judge", advisor), **SMALL)
    assert await failures(config) == await failures(config) == {}
    assert policy.loads == ["0", "1", "2"] * 2
    assert not [*(tmp_path / "run").glob("doctor*"), *(tmp_path / "run").glob("run.json")]


async def test_doctor_says_what_to_change(start_server, configure):
    policy, advisor = await start_server(FakeVllm, keeps_head=True), await start_server(FakeVllm, context=2000)
    advisor.script = [error(401, "Unauthorized")]
    advisor.reply = lambda _: {"content": "junk"}
    bus = f"nats://127.0.0.1:{free_port()}"
    config = configure(**on_servers("policy", policy), **on_servers("judge", advisor), **SMALL, bus__url=bus)
    found = await failures(config)
    assert found.keys() == {"broker", "tutor context", "writer context", "weight update", "judge", "tutor"}
    assert "tutor.max_tokens" in found["tutor context"]
    assert "tied output head" in found["weight update"]
    assert "STREAMRL_SERVER_KEY" in found["judge"]


async def test_doctor_notices_logprobs_without_the_temperature(start_server, configure):
    class Untempered(FakeSglang):
        async def decode(self, prompt, limit, parameters, *rest):
            tokens, rows, finish = await super().decode(prompt, limit, parameters, *rest)
            return tokens, [row * parameters["temperature"] for row in rows], finish

    found = await failures(configure(**on_servers("policy", await start_server(Untempered)), **SMALL))
    assert "SGLANG_RETURN_ORIGINAL_LOGPROB" in found["log-prob parity"]


async def test_doctor_notices_one_replica_that_cannot_load(start_server, configure):
    class Blind(FakeVllm):
        async def rpc(self, _):
            return error(500, "No such folder")

    found = await failures(
        configure(**on_servers("policy", await start_server(FakeVllm), await start_server(Blind)), **SMALL)
    )
    assert "read run.dir" in found["log-prob parity"]


async def test_doctor_leaves_a_training_server_alone(start_server, configure):
    policy = await start_server(FakeVllm)
    policy.label = "live-run/abc/7"
    found = await failures(configure(**on_servers("policy", policy), **SMALL))
    assert ("of the run live-run" in found["log-prob parity"], policy.loads) == (True, [])


async def test_doctor_on_the_command_line_with_local_engines(config_file):
    result = await asyncio.to_thread(streamrl, "doctor", config_file, "--json", **SMALL)
    assert [finding["status"] for finding in json.loads(result.stdout)["findings"]] == ["ok"] * 12

"""No server that streamrl starts answers without a key, and no key is on a command line."""

import os
import subprocess
import sys

import pytest

from streamrl.cli import serving
from streamrl.engines.remote.hooks.streamrl_vllm_guard import RequireKey
from streamrl.engines.remote.launch import SERVER_KEY
from streamrl.engines.remote.sglang import ADMIN_KEY
from streamrl.errors import FatalError


@pytest.fixture
def serve(config_file, tmp_path, monkeypatch):
    """Gives the arguments and the environment of the server that `streamrl serve` would become."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").touch()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    executed = []
    monkeypatch.setattr(os, "execve", lambda _, *call: executed.append(call))
    monkeypatch.delenv(ADMIN_KEY, raising=False)

    def run(engine):
        settings = [f"judge.engine={engine}", f"servers.{engine}={tmp_path}", "judge.device=cpu"]
        settings += ["judge.api_key_env=MY_KEY"]
        serving.serve("judge", str(config_file), settings, 1, "127.0.0.1", only_print=False, only_wait=False)
        return executed.pop()

    return run


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_server_needs_a_key_and_gets_it_in_its_environment(serve, monkeypatch, engine):
    monkeypatch.setenv("MY_KEY", "")
    with pytest.raises(FatalError, match="set MY_KEY"):
        serve(engine)
    monkeypatch.setenv("MY_KEY", "sk-secret\n")
    command, environment = serve(engine)
    assert ("sk-secret" in " ".join(command), environment[SERVER_KEY]) == (False, "sk-secret")
    assert environment["GLOO_SOCKET_IFNAME"] == environment["NCCL_SOCKET_IFNAME"] == "lo"
    assert ("streamrl_vllm_guard.RequireKey" in command) == (engine == "vllm")


def test_sglang_takes_the_one_key_for_both_uses(serve, monkeypatch, tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/launch_server.py").write_text(f"import os, sys\nprint(sys.argv[-1], os.getenv({ADMIN_KEY!r}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("MY_KEY", "sk-secret")
    command, environment = serve("sglang")
    assert subprocess.check_output(command, env=environment, text=True) == "--api-key=sk-secret sk-secret\n"


@pytest.mark.parametrize("given", ["", "mine"])
async def test_a_run_makes_up_a_key_for_its_servers(configure, monkeypatch, given):
    async def ready(*_):
        pass

    async def work():
        return os.environ[SERVER_KEY]

    monkeypatch.setenv(SERVER_KEY, given)
    monkeypatch.setattr(serving, "_until_generating", ready)
    monkeypatch.setattr(serving, "keep_running", lambda *_, **__: ready())
    key = await serving.with_servers(configure(judge__engine="vllm", judge__device="cpu"), work())
    assert key == given if given else len(key) == 32


@pytest.mark.parametrize(
    ("path", "header", "status"),
    [
        ("/collective_rpc", None, 401),
        ("/collective_rpc", b"Bearer wrong", 401),
        ("/v1/models", b"Bearer \xff", 401),
        ("/collective_rpc", b"Bearer right", 200),
        ("/health", None, 200),
    ],
)
async def test_vllms_control_routes_need_the_key(monkeypatch, path, header, status):
    sent = []

    async def send(message):
        sent.append(message)

    monkeypatch.setenv(SERVER_KEY, "right")
    guard = RequireKey(lambda *_: send({"status": 200}))
    await guard({"type": "http", "path": path, "headers": [(b"authorization", header)] if header else []}, None, send)
    assert sent[0]["status"] == status

"""The systemd units and the compose file."""

import asyncio
import configparser
import json
import os
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from streamrl.bus.jetstream import JetStreamBus
from streamrl.cli import processes, serving
from streamrl.config import BusConfig
from streamrl.engines.remote.launch import Launch
from streamrl.errors import FatalError
from tests.commands import report, streamrl
from tests.fake_servers import FakeVllm, error
from tests.servers import Nats, wait_until

OPS = Path(__file__).parents[1] / "ops"
BIN = Path(sys.executable).parent


def unit(name):
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read(OPS / "systemd" / name)
    return parser["Service"]


def command(line, instance, config):
    return shlex.split(
        line.replace("/opt/streamrl/bin", str(BIN)).replace("%i", instance).replace("${STREAMRL_CONFIG}", str(config))
    )


def test_systemd_accepts_the_units(tmp_path):
    for file in (OPS / "systemd").glob("streamrl*"):
        (tmp_path / file.name).write_text(file.read_text().replace("/opt/streamrl/bin", str(BIN)))
    units = [tmp_path / name for name in ("streamrl.target", "streamrl-worker@.service", "streamrl-server@.service")]
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (result.returncode, "streamrl" in result.stdout + result.stderr) == (0, False), result.stderr
    assert (unit("streamrl-worker@.service")["Restart"], unit("streamrl-server@.service")["Restart"]) == (
        "on-failure",
        "always",
    )


@pytest.fixture
def certificate(tmp_path):
    """One self-signed certificate, as authority, server and client."""
    key, cert, both = (tmp_path / name for name in ("key.pem", "cert.pem", "both.pem"))
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-keyout",
        key,
        "-out",
        cert,
    ]
    subprocess.run([*request, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    both.write_text(cert.read_text() + key.read_text())
    return key, cert, both


@pytest.mark.slow
def test_the_worker_units_command_runs_a_whole_run_over_tls_and_leaks_no_secret(
    config_file, tmp_path, postgres, certificate
):
    key, cert, both = certificate
    options = [
        "--user",
        "me",
        "--pass",
        "hunter2",
        "--tlsverify",
        "--tlscert",
        cert,
        "--tlskey",
        key,
        "--tlscacert",
        cert,
    ]
    text = (
        config_file.read_text().replace("epochs = 2", "epochs = 12").replace("tutor = {", 'tutor = {trigger = "none", ')
    )
    config_file.write_text(f'bus = {{tls_ca = "{cert}", tls_cert = "{both}"}}\n{text}')
    run, store = tmp_path / "run", postgres.new_database().replace("tester@", "tester:hunter2@")

    with (
        Nats(tmp_path / "nats", *options) as nats,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
        ExitStack() as stack,
    ):
        systemd.bind(address := f"\0streamrl-test-{os.getpid()}")
        environment = os.environ | {
            "STREAMRL_LOG": "json",
            "NOTIFY_SOCKET": "@" + address[1:],
            "STREAMRL_STORE_URL": store,
        }
        environment["STREAMRL_BUS_URL"] = f"tls://me:hunter2@127.0.0.1:{nats.port}"

        def start(instance):
            arguments = command(unit("streamrl-worker@.service")["ExecStart"], instance, config_file)
            process = subprocess.Popen(
                arguments, env=environment, stderr=stack.enter_context((tmp_path / f"{instance}.log").open("w"))
            )
            stack.callback(process.kill)
            return process

        workers = [start(name) for name in ("rollout-1", "judge-1", "tutor-1", "learner", "scheduler")]
        systemd.settimeout(60)
        heard = []
        while heard.count(b"READY=1") < 5 or b"WATCHDOG=1" not in heard:
            heard.append(systemd.recv(100))
        wait_until(lambda: "trained" in (tmp_path / "learner.log").read_text(), 120)
        listeners = [
            c.laddr.ip for w in workers for c in psutil.Process(w.pid).net_connections() if c.status == "LISTEN"
        ]
        assert listeners == ["127.0.0.1"] * 5
        draining = workers.pop(0)
        draining.terminate()
        assert draining.wait(30) == int(unit("streamrl-worker@.service")["SuccessExitStatus"])
        assert [process.wait(120) for process in (*workers, start("rollout-2"))] == [0] * 5

        wrong = streamrl("worker", "judge", config_file, code=75, bus__url=f"tls://me:hunter3@127.0.0.1:{nats.port}")
        assert "authorization" in wrong.stderr.lower()

    assert report("status", run)["ledger"]["trained"] == 96
    assert json.loads((tmp_path / "learner.log").read_text().splitlines()[0])["role"] == "learner"
    dump = subprocess.check_output([postgres.programs / "pg_dump", store])
    files = [path.read_bytes() for path in (*run.rglob("*"), *tmp_path.glob("*.log")) if path.is_file()]
    assert not any(b"hunter" in content for content in (dump, wrong.stderr.encode(), *files))


async def test_the_server_units_commands(config_file, tmp_path, start_server, monkeypatch):
    monkeypatch.setenv("STREAMRL_SERVER_KEY", "key")
    server, service = await start_server(FakeVllm), unit("streamrl-server@.service")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "bin/vllm").chmod(0o755)
    judge = f'judge = {{engine = "vllm", device = "cpu,cpu", port = {server.port - 1}, '
    config_file.write_text(f'servers.vllm = "{tmp_path}"\n' + config_file.read_text().replace("judge = {", judge))
    assert f"--port {server.port}" in subprocess.check_output(
        command(service["ExecStart"], "judge-2", config_file), text=True
    )
    await asyncio.to_thread(subprocess.run, command(service["ExecStartPost"], "judge-2", config_file), check=True)
    assert server.requests[-1]["max_tokens"] == 1


async def test_a_server_that_is_healthy_and_never_generates_is_not_ready(configure, start_server):
    server = await start_server(FakeVllm)
    server.script = [error(500, "Engine died") for _ in range(9)]
    config = configure(judge__engine="vllm", judge__device="cpu", judge__port=server.port, servers__start_seconds=0.5)
    with pytest.raises(FatalError, match="generated no token"):
        await serving._until_generating(config, [Launch("judge", 0, config.judge)])


async def test_a_server_that_exits_with_0_is_restarted_and_its_children_are_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "QUICK_DEATHS_LIMIT", 2)
    with pytest.raises(FatalError, match="server stopped"):
        await processes.keep_running(["sh", "-c", "sleep 600 & echo $!"], {}, tmp_path / "server.log", may_finish=False)
    children = [int(line) for line in (tmp_path / "server.log").read_text().split()]
    assert len(children) == 2

    def alive(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(alive, children)), 5)


async def test_a_long_log_is_rotated_while_its_process_writes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "LOG_BYTES", 5)
    monkeypatch.setattr(processes, "LOG_CHECK_SECONDS", 0.01)
    log = tmp_path / "worker.log"
    script = f"echo a long line; while [ -s {log} ]; do sleep 0.01; done; echo end"
    await processes.keep_running(["sh", "-c", script], {}, log, may_finish=True)
    assert (log.read_text(), (tmp_path / "worker.log.1").read_text()) == ("end\n", "a long line\n")


async def test_compose_needs_its_passwords_and_publishes_on_loopback_only(tmp_path, monkeypatch):
    files = ["-f", OPS / "containers/compose.yaml", "-f", OPS / "containers/compose.gpu.yaml"]
    compose = ["docker-compose", "--env-file", OPS / "containers/env.example", "--profile", "gpu", *files, "config"]
    passwords = {f"{name}_PASSWORD": "12e5" for name in ("NATS", "POSTGRES", "READER", "GRAFANA")}
    environment = os.environ | passwords | {"PROJECT": str(tmp_path)}
    services = yaml.safe_load(subprocess.check_output(compose, env=environment))["services"]
    assert {"policy-server", "rollout", "grafana"} < services.keys()
    assert all("127.0.0.1" in str(port) for service in services.values() for port in service.get("ports", []))
    for name in passwords:
        assert subprocess.run(compose, env=environment | {name: ""}, capture_output=True).returncode

    assert "12e5" not in str([service.get("command") for service in services.values()])
    monkeypatch.setenv("NATS_PASSWORD", services["nats"]["environment"]["NATS_PASSWORD"])
    with Nats(tmp_path / "nats", "--config", OPS / "containers/nats.conf") as nats:
        await (await JetStreamBus.connect(BusConfig(url=f"streamrl:12e5@127.0.0.1:{nats.port}"), "run")).aclose()

import json
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from streamrl.cli.terminal import one_line
from streamrl.config_files import load_config
from tests import tiny
from tests.commands import ask_sqlite, report, started, streamrl
from tests.conftest import SMOKE_TEMPLATES, heldout_rows, write_rows
from tests.servers import free_port, wait_until

LONG = {"train__epochs": 12, "train__checkpoint_every": 5, "tutor__trigger": "none"}


def wait_for_step(run, step):
    wait_until(lambda: ask_sqlite(run, f"SELECT 1 FROM training_steps WHERE step = {step}"), 120)


def assert_finished_whole(run, groups):
    status = report("status", run)
    assert status["state"] == "finished"
    assert status["ledger"] | {"planned": groups, "trained": groups, "dropped": 0, "balanced": True} == status["ledger"]
    assert ask_sqlite(run, "SELECT count(DISTINCT epoch || prompt_id), count(*) FROM trained_groups") == [
        (groups, groups)
    ]


def test_train_then_status_lineage_and_export(config_file, model, tmp_path):
    heldout, run, out = write_rows(tmp_path / "heldout.jsonl", heldout_rows(2)), tmp_path / "run", tmp_path / "out"
    settings = {"data__heldout": heldout, "train__epochs": 1, "run__templates": SMOKE_TEMPLATES}
    output = streamrl("train", config_file, **settings).stdout
    assert [file.name for file in run.glob("store.db*")] == ["store.db"]
    assert_finished_whole(run, 8)
    assert "step 2/2  reward" in output
    assert "step 0/2  " in output
    assert "Held-out reward" in output
    assert (output.count("before (reward"), output.count("after (reward")) == (2, 2)
    assert "the ledger balances" in streamrl("status", run).stdout

    [deepest] = report("lineage", run, "--limit", 1)
    assert [row["revision"] for row in report("lineage", run, deepest["prompt_id"])] == [0, 1]
    assert one_line(deepest["constraint_text"], 1000) in output
    assert "revision 1" in streamrl("lineage", run, deepest["prompt_id"]).stdout
    assert deepest["prompt_id"] in streamrl("lineage", run).stdout

    streamrl("export", "model", run, out)
    exported, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    [checkpoint] = map(load_file, run.glob("checkpoints/*/*"))
    assert all(torch.equal(checkpoint[f"weight/{name}"], tensor) for name, tensor in exported.named_parameters())
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert not torch.equal(exported.lm_head.weight, tiny.stock_model(model).lm_head.weight)
    assert exported.generation_config.eos_token_id == [tiny.END_OF_TURN, tiny.END_OF_TEXT]
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.THINKING_CHAT
    assert "exists already" in streamrl("export", "model", run, out, code=2).stderr


@pytest.mark.slow
def test_train_resumes_after_ctrl_c_and_kill(config_file, tmp_path):
    for step, how, code in ((2, signal.SIGINT, 130), (8, signal.SIGKILL, -9)):
        with started("train", config_file, **LONG) as process:
            wait_for_step(tmp_path / "run", step)
            process.send_signal(how)
            assert process.wait(20) == code
    streamrl("train", config_file, **LONG)
    assert_finished_whole(tmp_path / "run", 96)


@pytest.mark.slow
def test_up_serves_metrics_and_outlives_any_process(config_file, tmp_path):
    run, settings = tmp_path / "run", {"workers__rollout": 2, "bus__ack_seconds": 2, **LONG, "train__epochs": 30}
    with started("up", config_file, **settings) as process:
        wait_for_step(run, 2)
        children = psutil.Process(process.pid).children()
        wait_until(lambda: len(list(run.glob("metrics/*.json"))) == 6)
        addresses = [json.loads(file.read_text())[0]["targets"][0] for file in run.glob("metrics/*.json")]

        def scraped():
            return "".join(urllib.request.urlopen(f"http://{each}/metrics").read().decode() for each in addresses)

        wait_until(lambda: scraped().count("\nstreamrl_reward_variance{") == 1)
        assert 'streamrl_jobs_total{result="done",role="judge",run="run-' in scraped()
        process.kill()
        assert len(children) == 7
        wait_until(lambda: not any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children), 10)

    [(step,)] = ask_sqlite(run, "SELECT max(step) FROM steps")
    with started("up", config_file, **settings) as process:
        wait_for_step(run, step + 1)
        for child in psutil.Process(process.pid).children():
            if child.name() == "nats-server" or "judge" in child.cmdline():
                child.kill()
        assert "in use" in streamrl("train", config_file, code=2).stderr
        assert process.wait(120) == 0, process.stdout.read()
    assert_finished_whole(run, 240)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train nothing.toml", "cannot read the config nothing.toml"),
        ("train {} --set data.path=gone.jsonl", "gone.jsonl: No such file"),
        ("train {} --set train.epoch=1", "did you mean train.epochs?"),
        ("train {} --set train.epochs=many", "bad value for train.epochs"),
        ("train {} --set judge.model=./no/such/folder", "unknown model ./no/such/folder"),
        ("train {} --set policy.model=nobody/nothing", "unknown model nobody/nothing"),
        ("up {} --set bus.url=nats://me:hunter2@127.0.0.1:PORT", "cannot reach NATS at nats://127.0.0.1"),
        ("train {} --set store.url=postgresql://me:hunter2@127.0.0.1:PORT/x", "cannot open the store"),
        ("worker judge {}", "set bus.url"),
        ("worker judge {} --set bus.url=nats://localhost --set judge.engine=vllm --set judge.device=cpu", "SERVER_KEY"),
        ("status .", "not a run's folder"),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_loads(config_file, tmp_path, monkeypatch, words, message):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    words = words.replace("PORT", str(free_port())).format(config_file).split()
    lines = streamrl(*words, code=75 if "127.0.0.1" in words[-1] else 2, cwd=tmp_path).stderr.splitlines()
    [line] = [line for line in lines if not line.startswith("import time:")]
    assert message in line
    assert "hunter2" not in line
    assert not any(line.endswith(" torch") for line in lines)


def test_only_the_learner_imports_torch():
    modules = "streamrl.cli.running, " + ", ".join(
        f"streamrl.workers.{r}" for r in ("scheduler", "rollout", "judge", "tutor")
    )
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("preset", ["quickstart", "smoke", "paper", "paper/eva"])
def test_init_writes_a_project_and_overwrites_nothing(tmp_path, preset):
    streamrl("init", tmp_path, "--preset", preset)
    config, original = load_config(str(next(tmp_path.glob("*.toml")))), load_config(preset)
    assert (config.run.templates, config.tutor) == (str(tmp_path / "templates"), original.tutor)
    assert config.data.path == (str(tmp_path / "data/prompts.jsonl") if "paper" not in preset else original.data.path)
    assert ("demands" in (tmp_path / "templates/edit_append.jinja").read_text()) == (preset == "smoke")
    (tmp_path / "data/prompts.jsonl").write_text("mine")
    assert "exists already" in streamrl("init", tmp_path, "--preset", preset, code=2).stderr
    assert (tmp_path / "data/prompts.jsonl").read_text() == "mine"


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    streamrl("init", "~/mine", cwd=tmp_path)
    assert (tmp_path / "mine/quickstart.toml").exists()


def test_model_text_cannot_drive_the_terminal():
    assert one_line("a\x1b[2J\x9b\r\nb") == "a\ufffd[2J\ufffd b"

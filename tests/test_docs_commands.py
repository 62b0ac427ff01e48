"""The manual's commands, run in order as each page gives them, with a tiny model and few rows in place of real ones."""

import json
import re
import shutil

import pytest
from typer.testing import CliRunner

from streamrl import api
from streamrl.cli import running, studying, terminal
from streamrl.cli.app import app
from streamrl.rewards import writing
from streamrl.tutoring import edits
from tests import evaluations
from tests.conftest import JUDGED, heldout_rows, prompt_rows, write_rows
from tests.test_docs import PAGES, commands

# One waits for the other four workers, as in test_deployment.py. The rest repeat a measurement of half an hour.
NOT_RUN = re.compile(r"^worker |\$C")
TAKE_A_CONFIG = ("train", "up", "doctor", "rubrics", "study", "fit", "judge", "tutor")
SMALL_JUDGE = ["judge.engine=local", "judge.thinking=false", "judge.reason_chars=4"]
SMALL = [
    *SMALL_JUDGE,
    *(f"{role}.{each}" for role in ("policy", "judge") for each in ("model=tiny", "device=cpu")),
    *("policy.engine=local", "policy.thinking=false", "sampling.max_tokens=4", "sampling.group_size=2"),
    *("tutor.thinking=false", "tutor.reason_chars=4", "tutor.max_tokens=1000", "judge.max_tokens=200"),
    *("writer.model=tiny", "writer.engine=local", "writer.device=cpu", "writer.max_tokens=600"),
    *(
        "writer.max_criteria=1",
        "data.max_prompt_tokens=200",
        "train.device=cpu",
        "train.max_steps=1",
        "train.batch_prompts=2",
    ),
]
STAND_INS = {
    r"Qwen/\S+": "tiny",
    r"--judge-url \S+": "--judge tiny",
    r"--step \d+": "--step 1",
    r"--seeds \d+": "--seeds 1",
    # Five processes take long to start, and test_cli.py runs them.
    r"^up ": "train ",
}
BENCHMARK_ROWS = {
    "ifeval": evaluations.ifeval_rows(2),
    "followbench": evaluations.followbench_rows(),
    "infobench": evaluations.infobench_rows(1),
    "advancedif": evaluations.advancedif_rows(),
}


@pytest.fixture
def folder(config_file, model, tmp_path, monkeypatch):
    """Holds every file that a page takes for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(terminal, "exit_now", lambda _, message: pytest.fail(message))
    monkeypatch.setattr(studying, "_train", lambda arm, *_: running.train(arm.source, arm.overrides))
    # Random weights would fill a rubric's form for hundreds of tokens.
    monkeypatch.setattr(writing, "MAX_CRITERION_CHARS", 12)
    monkeypatch.setattr(edits, "MAX_CONSTRAINT_CHARS", 12)
    shutil.copytree(model, "tiny")
    write_rows(tmp_path / "heldout.jsonl", heldout_rows(2))
    for name in ("my", "run", "a", "b"):
        (tmp_path / f"{name}.toml").write_text('extends = "tiny.toml"\ndata.heldout = "heldout.jsonl"')
    for name, rows in BENCHMARK_ROWS.items():
        write_rows(tmp_path / f"{name}.jsonl", rows)
    shutil.copy("ifeval.jsonl", "input_data.jsonl")
    write_rows(tmp_path / "responses.jsonl", [{"response": "Fine."}] * 2)
    write_rows(tmp_path / "rubrics.jsonl", prompt_rows(2))
    labels = [{"criterion": f"Is it {met}?", "reason": "So.", "met": met} for met in ("yes", "no")]
    write_rows(tmp_path / "labels.jsonl", [row | {"response": "Hi", "labels": labels} for row in prompt_rows(3)])
    pair = {"input": "Name a fruit.", "output_1": "A carrot.", "output_2": "A pear.", "label": 2, "rubric": JUDGED}
    (tmp_path / "pairs.json").write_text(json.dumps([pair]))
    (tmp_path / "prompts.csv").write_text("id,prompt\na,Say hello.\n")
    return tmp_path


def shrunk(line):
    for pattern, stand_in in STAND_INS.items():
        line = re.sub(pattern, stand_in, line)
    words = line.split()
    settings = SMALL * (words[0] in TAKE_A_CONFIG)
    if {"paper", "rifl"} & set(words) and words[0] != "fit":
        settings = [*settings, "data.path=prompts.jsonl"]
    # What a page sets stands, since it comes last. Only a server is never started.
    at = words.index("--set") if "--set" in words else len(words)
    words[at:at] = [f"--set={each}" for each in settings]
    for_eval = [*SMALL_JUDGE, "policy.engine=local", "sampling.max_tokens=4"]
    if words[0] in ("judge", "tutor") and "--prompts" not in words:
        words.append("--prompts=2")
    if words[0] == "fit":
        words.append("--epochs=1")
    if words[0] == "eval":
        words += ["--repeats=1"] * ("--responses" not in words)
        words += [f"--data={words[1]}.jsonl"] * ("--data" not in words) + [f"--set={each}" for each in for_eval]
    if words[0] == "study":
        words += ["--benchmark=advancedif=advancedif.jsonl"] * ("--benchmark" not in words)
        words += ["--repeats=1", *(f"--eval-set={each}" for each in for_eval)]
    return words


def lines_of(page):
    return [line for line in map(" ".join, commands(PAGES[page])) if not NOT_RUN.search(line)]


@pytest.mark.parametrize("page", [page for page in PAGES if lines_of(page)], ids=lambda path: path.name)
@pytest.mark.slow
def test_the_commands_run(page, folder):
    lines = lines_of(page)
    for run in sorted({name for line in lines for name in re.findall(r"runs/(?:mine|tutor|base-rubrics)\b", line)}):
        api.train("my.toml", {"run.dir": run, "train.max_steps": 1, "tutor.trigger": "none"})
    for line in lines:
        result = CliRunner().invoke(app, shrunk(line), catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"

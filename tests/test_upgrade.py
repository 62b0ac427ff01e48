"""A run that the release made opens, resumes and exports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from streamrl.cli.exporting import export_model, fork
from streamrl.config_files import load_config
from streamrl.workers.run import open_run
from tests import tiny
from tests.conftest import prompt_rows, write_rows
from tests.pipeline import assert_each_trained_once, column, query, run_to_end

RELEASE = "4e622f8"
RUBRIC = [
    {"criterion": "Is it good?", "weight": 0.7},
    {"criterion": "Has no commas", "weight": 0.3, "check": {"id": "punctuation:no_comma"}},
]
TRAIN = """
import asyncio, sys
from streamrl.config_files import load_config
from tests.pipeline import run_to_end
asyncio.run(run_to_end(load_config(sys.argv[1], sys.argv[2:])))
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def run_the_release(release, config_file, settings):
    overrides = [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
    environment = os.environ | {"PYTHONPATH": str(release)}
    subprocess.run([sys.executable, "-c", TRAIN, config_file, *overrides], cwd=release, env=environment, check=True)


def test_a_fork_keeps_the_papers_reward_and_finds_the_presets_templates(release, config_file, tmp_path):
    presets = release / "streamrl" / "presets"
    settings = {"judge__guards": False, "tutor__trigger": "none", "run__templates": presets / "templates"}
    run_the_release(release, config_file, settings)
    fork(tmp_path / "run", tmp_path / "fork", None)
    forked = load_config(str(tmp_path / "fork" / "fork.toml"), [])
    assert (forked.judge.paper_reward, forked.run.templates) == (True, str(presets / "smoke" / "templates"))


async def test_it_takes_the_mended_reward_and_says_from_which_step(
    release, config_file, configure, store_url, tmp_path
):
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(4, RUBRIC))
    settings = {"store__url": store_url, "judge__guards": True, "tutor__rounds": 1}
    run_the_release(release, config_file, settings)

    finished = open_run(configure(**settings))
    stored = "SELECT job_key, response, reward FROM responses JOIN trained_groups USING (job_key) WHERE step <= 2"
    rewards = set(query(finished, stored))
    assert (len(rewards), query(finished, "SELECT * FROM setting_changes")) == (32, [])
    sources = query(finished, "SELECT DISTINCT position, source FROM criterion_scores ORDER BY position")
    assert [source for _, source in sources] == ["judge", "check", "judge", "judge", "check"]

    run = await run_to_end(configure(**settings, train__epochs=3))
    assert_each_trained_once(run)
    assert set(query(run, stored)) == rewards
    changes = dict(query(run, "SELECT setting, after_step FROM setting_changes"))
    assert (changes["reward"], changes["template.judge"]) == (2, 2)
    weights = "SELECT DISTINCT weight FROM criterion_scores WHERE position = 2 AND step = {}"
    assert [column(run, weights.format(step)) for step in (2, 3)] == [[25], [pytest.approx(0.175)]]
    assert column(open_run(run.config), "SELECT count(*) FROM prompt_lineage WHERE edit = 'rescale'") == [4]
    export_model(run.folder.path, tmp_path / "out", None)
    assert tiny.stock_model(tmp_path / "out").config.model_type == "qwen3"

"""What a run accepts, and refuses, when it is opened again."""

import asyncio
import shutil
from functools import partial

import pytest

from streamrl.cli.exams import checkpoint
from streamrl.cli.exporting import export_model
from streamrl.config_files import load_config
from streamrl.errors import FatalError, TryAgainError
from streamrl.messages import Role
from streamrl.workers import run as opening
from streamrl.workers import run as run_module
from streamrl.workers.run import join_run, open_run
from tests import tiny
from tests.conftest import prompt_rows, write_rows
from tests.pipeline import column, query, run_to_end


def test_a_changed_setting_or_data_file_is_refused(configure, tmp_path):
    open_run(configure())
    open_run(configure(train__microbatch_tokens=5, judge__jobs=1))
    with pytest.raises(FatalError, match=r"train\.kl was 0\.001 and is now 0\.5"):
        open_run(configure(train__kl=0.5, run__accept_changes=True))
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(9))
    with pytest.raises(FatalError, match=r"data\.path has changed"):
        open_run(configure())


def test_a_changed_template_needs_an_override_which_is_recorded(configure, tmp_path):
    open_run(configure())
    (tmp_path / "judge_logit.jinja").write_text("{{ response }} {{ criterion }}")
    with pytest.raises(FatalError, match=r"template\.judge has changed.*run\.accept_changes"):
        open_run(configure(run__templates=tmp_path))
    open_run(configure(run__templates=tmp_path, run__accept_changes=True))
    run = open_run(configure(run__templates=tmp_path))
    assert query(run, "SELECT setting, after_step FROM setting_changes") == [("template.judge", 0)]


async def test_changed_starting_weights_and_a_plan_that_ends_in_the_past_are_refused(configure, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    await run_to_end(configure(policy__model=model, train__epochs=1))
    with pytest.raises(FatalError, match="has reached step 2"):
        open_run(configure(policy__model=model, train__max_steps=1))
    tiny.save_model(tmp_path / "model", seed=1)
    with pytest.raises(FatalError, match=r"weights of policy\.model have changed"):
        await run_to_end(configure(policy__model=model))


def test_a_worker_joins_only_the_schedulers_run(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(run_module, "JOIN_SECONDS", 0)
    run = open_run(configure())
    assert join_run(configure(data__path="not needed")).store.run_id == run.store.run_id
    with pytest.raises(FatalError, match=r"same run\.dir"):
        join_run(configure(run__dir=tmp_path / "elsewhere"))
    with pytest.raises(FatalError, match=r"train\.kl is not what the scheduler has"):
        join_run(configure(train__kl=1))


async def test_workers_leave_when_the_scheduler_resumes_with_other_settings(configure):
    working = asyncio.create_task(run_to_end(configure(), roles=[Role.JUDGE]))
    await asyncio.sleep(1)
    open_run(configure(train__epochs=3))
    with pytest.raises(TryAgainError, match="start this worker again"):
        await working


def test_a_worker_on_another_machine_never_opens_sqlite(configure, monkeypatch):
    run_id = open_run(configure()).store.run_id
    assert opening.join_run(configure()).store.run_id == run_id
    monkeypatch.setattr(opening, "JOIN_SECONDS", 0)
    monkeypatch.setattr(opening, "this_machine", lambda: "another")
    with pytest.raises(FatalError, match="one machine only"):
        opening.join_run(configure())


def test_a_copy_never_writes_to_the_originals_store(configure, tmp_path):
    def opened(name, **settings):
        return open_run(configure(run__dir=tmp_path / name, **settings)).store.run_id

    shared = {"store__url": f"sqlite:///{tmp_path}/shared.db"}
    run_id = opened("first", **shared)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    with pytest.raises(FatalError, match=r"is a copy of .*first"):
        opened("copy", **shared)
    (tmp_path / "first").rename(tmp_path / "moved")
    assert opened("moved", **shared) == opened("moved", **shared) == run_id

    run_id = opened("alone")
    shutil.copytree(tmp_path / "alone", tmp_path / "alone-too")
    assert opened("alone-too") == run_id


async def test_the_starting_model_may_move_and_may_not_change(configure, model, tmp_path):
    await run_to_end(configure(train__max_steps=1))
    run = await run_to_end(configure(train__max_steps=2, policy__model=shutil.copytree(model, tmp_path / "moved")))
    assert column(run, "SELECT max(step) FROM training_steps") == [2]
    with pytest.raises(FatalError, match=r"weights of policy\.model have changed"):
        await run_to_end(configure(train__max_steps=3, policy__model=tiny.save_model(tmp_path / "other", seed=1)))


async def test_older_weights_never_stand_in_for_the_latest(configure, tmp_path):
    run = await run_to_end(configure(train__max_steps=2))
    shutil.rmtree(next(run.folder.weights.path.glob("step000002*")))
    for command in (partial(export_model, out=tmp_path / "out"), checkpoint):
        with pytest.raises(FatalError, match="step 2 are not in the run's folder"):
            command(run.folder.path, step=None)


@pytest.mark.parametrize("file", ["kept.db", "~/kept.db"])
def test_an_sqlite_url_is_a_path_like_any_other(config_file, tmp_path, monkeypatch, file):
    (home := tmp_path / "50%25 mine?").mkdir()
    monkeypatch.setenv("HOME", str(home))
    (home / "run.toml").write_text(f'extends = "{config_file}"\nrun.dir = "run"\nstore.url = "sqlite:///{file}"')
    open_run(load_config(str(home / "run.toml")))
    assert (home / "kept.db").exists()

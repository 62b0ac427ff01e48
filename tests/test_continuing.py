"""Adding prompts, going back to a step, and stopping gently."""

import asyncio

import pytest
import torch
from safetensors.torch import load_file

from streamrl.bus.memory import MemoryBus
from streamrl.cli.adding import add_prompts
from streamrl.cli.exporting import export_model, fork
from streamrl.config_files import load_config
from streamrl.errors import FatalError
from streamrl.learning.trainer import Trainer
from streamrl.messages import Role
from streamrl.run_folder import Shelf
from streamrl.workers import learner
from streamrl.workers.hosting import host
from streamrl.workers.run import open_run
from streamrl.workers.shift import Shift
from tests.conftest import heldout_rows, prompt_rows, write_rows
from tests.fakes import ScriptedEngines, ScriptedSampler
from tests.pipeline import assert_each_trained_once, column, query, run_to_end, until


async def test_prompts_added_to_a_live_run_join_a_later_epoch(configure, store_url, tmp_path):
    config = configure(store__url=store_url, train__epochs=7, tutor__every=3)
    run, gate = open_run(config), asyncio.Event()
    working = asyncio.create_task(run_to_end(config, ScriptedEngines(ScriptedSampler(lambda _: gate.wait()))))
    await until(lambda: column(run, "SELECT 1 FROM jobs"))
    more = write_rows(tmp_path / "more.jsonl", prompt_rows(10) + prompt_rows(11, rubric=None)[10:])
    for _ in range(2):
        await asyncio.to_thread(add_prompts, run.folder.path, more)
    with pytest.raises(FatalError, match="another prompt with the id p0"):
        add_prompts(run.folder.path, write_rows(more, [{"id": "p0", "prompt": "Different."}]))
    gate.set()
    await working
    assert_each_trained_once(run)
    assert column(run, "SELECT count(*) FROM trained_groups GROUP BY epoch ORDER BY epoch") == [8] * 3 + [11] * 4


async def test_prompts_added_to_a_finished_run_wait_for_more_epochs(configure, tmp_path, capsys):
    run = await run_to_end(configure(train__epochs=1))
    add_prompts(run.folder.path, write_rows(tmp_path / "more.jsonl", prompt_rows(9)))
    assert "train.epochs=2" in capsys.readouterr().out
    assert_each_trained_once(await run_to_end(configure(train__epochs=2)))
    assert column(run, "SELECT count(*) FROM trained_groups") == [8 + 9]


async def test_a_fork_starts_from_a_steps_weights_and_revisions(configure, tmp_path):
    heldout = write_rows(tmp_path / "heldout.jsonl", heldout_rows(1))
    run = await run_to_end(configure(train__epochs=5, train__snapshot_every=3, data__heldout=heldout))
    with pytest.raises(FatalError, match="one of 2, 3, 4, 6, 7, 8, 9, 10"):
        export_model(run.folder.path, tmp_path / "gone", 5)
    fork(run.folder.path, tmp_path / "fork", 4)

    config = load_config(str(tmp_path / "fork/fork.toml"), ["train.epochs=1", "tutor.trigger=none"])
    forked = await run_to_end(config)
    assert_each_trained_once(forked)
    seeds = "SELECT prompt_id, prompt_text, rubric FROM prompt_lineage WHERE revision = {} ORDER BY 1"
    assert query(forked, seeds.format(0)) == query(run, seeds.format(2))
    [start], [snapshot] = forked.folder.weights.path.glob("step000000*"), run.folder.weights.path.glob("step000004*")
    before, after = (load_file(folder / "model.safetensors") for folder in (snapshot, start))
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    assert (config.train.learning_rate, forked.heldout) == (1e-3, ["heldout/p0"])


async def test_a_drain_finishes_the_jobs_in_hand_and_takes_no_more(configure):
    run, shift, sampler = open_run(configure(policy__jobs=2)), Shift(), ScriptedSampler(lambda _: asyncio.sleep(0.5))
    working = asyncio.create_task(host(run, MemoryBus(), list(Role), ScriptedEngines(sampler), shift))
    await until(lambda: len(sampler.requests) == 2)
    shift.drain_seconds = 20
    await shift.drain()
    working.cancel()
    await asyncio.gather(working, return_exceptions=True)
    assert (len(sampler.requests), column(run, "SELECT count(DISTINCT job_key) FROM responses")) == (2, [2])


async def test_a_full_disk_is_waited_out_and_costs_no_checkpoint(configure, monkeypatch):
    config, save, attempts = configure(train__checkpoint_every=2, train__keep_checkpoints=1), Trainer.save, []

    def half_written(trainer, folder):
        save(trainer, folder)
        attempts.append(sorted(each.name[:10] for each in folder.parent.iterdir()))
        if len(attempts) in (2, 3):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Trainer, "save", half_written)
    monkeypatch.setattr(learner, "DISK_RETRY_SECONDS", 0)
    run = await run_to_end(config)
    assert attempts[1:] == [["step000002", "step000004"]] * 3
    assert [each.name[:10] for each in run.folder.checkpoints.path.iterdir()] == ["step000004"]


async def test_a_checkpoint_that_the_store_does_not_name_is_ignored_and_a_missing_one_is_an_error(configure):
    run = await run_to_end(configure(train__epochs=1))
    (stray := run.folder.checkpoints.path / "step000099-lease1-abcd").mkdir()
    await run_to_end(configure(train__epochs=2))
    assert not stray.exists()
    for file in run.folder.checkpoints.path.glob("step000004*/*"):
        file.unlink()
    with pytest.raises(FatalError, match=r"checkpoint .* is missing"):
        await run_to_end(configure(train__epochs=3))


def test_a_replaced_learner_prunes_nothing_of_its_successors(tmp_path):
    shelf = Shelf(tmp_path)
    with shelf.writing(5, lease=1) as own, shelf.writing(6, lease=2) as successors:
        pass
    shelf.prune([], lease=1)
    assert (own.exists(), successors.exists()) == (False, True)


async def test_two_runs_share_a_database_and_a_broker(configure, nats, postgres, tmp_path):
    shared = {"bus__url": nats.url, "store__url": postgres.new_database()}
    configs = [configure(run__dir=tmp_path / str(seed) / "run", run__seed=seed, **shared) for seed in range(2)]
    for run in await asyncio.gather(*map(run_to_end, configs)):
        assert_each_trained_once(run)
        assert column(run, "SELECT count(*) FROM prompt_lineage GROUP BY run_id") == [24, 24]

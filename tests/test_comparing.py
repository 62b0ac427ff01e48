"""`streamrl compare` and `streamrl study`, and the intervals that they show."""

import json
import random
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.cli import comparing, studying
from streamrl.cli.evaluating import evaluate
from streamrl.cli.exams import Request, checkpoint, choose_subject
from streamrl.cli.tables import print_table
from streamrl.errors import FatalError
from streamrl.evaluation import results
from streamrl.evaluation.benchmark import Tally
from streamrl.evaluation.comparison import difference
from streamrl.store import runs
from streamrl.store.schema import runs as runs_table
from tests.conftest import JUDGED, heldout_rows, write_rows
from tests.evaluations import ifeval_rows, script
from tests.pipeline import run_to_end

COLUMN = ("bench", "metric")


def scores(values, column=COLUMN):
    return {column: [Tally(column[1], "", str(unit), value, 1) for unit, value in enumerate(values)]}


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=5, max_size=5))
def test_the_interval_is_the_paired_t_interval(pairs):
    ours, theirs = zip(*pairs, strict=True)
    gaps = [one - other for one, other in pairs]
    gap = difference([scores(ours)], [scores(theirs)], [COLUMN])
    assert (gap.value, gap.margin) == pytest.approx((fmean(gaps), 2.776 * stdev(gaps) / 5**0.5), abs=1e-6)


def test_repeats_and_a_second_metric_of_the_same_prompts_are_not_more_evidence():
    twin = ("bench", "twin")
    ours, theirs = scores([0, 100, 100]), scores([0, 0, 100])
    once = difference([ours], [theirs], [COLUMN])
    doubled = [[{COLUMN: side[COLUMN] * 2, twin: side[COLUMN]}] for side in (ours, theirs)]
    twice = difference(*doubled, [COLUMN, twin])
    assert (twice.value, twice.margin) == pytest.approx((once.value, once.margin))


def test_seeds_that_disagree_widen_the_interval_and_only_shared_prompts_count():
    gap = difference([scores([10] * 4), scores([30] * 4)], [scores([0] * 4 + [100])], [COLUMN])
    assert (gap.value, gap.margin) == pytest.approx((20, 127.06))
    assert difference([scores([1])], [scores([0])], [COLUMN]).margin is None
    assert difference([scores([1])], [{}], [COLUMN]) is None


def test_intervals_of_pooled_ratios_in_subsets_cover_the_truth_95_times_in_100():
    draw, covered = random.Random(0), 0
    for _ in range(400):
        units = [(str(unit), "ab"[unit < 15], draw.randint(1, 6), draw.uniform(0.2, 0.7)) for unit in range(50)]
        ours, theirs = (
            [
                Tally("metric", subset, unit, 100 * sum(draw.random() < ease + gain for _ in range(size)), size)
                for unit, subset, size, ease in units
            ]
            for gain in (0.1, 0)
        )
        gap = difference([{COLUMN: ours}], [{COLUMN: theirs}], [COLUMN])
        covered += abs(gap.value - 10) < gap.margin
    assert 0.92 <= covered / 400 <= 0.98


@pytest.fixture
def configs(config_file, tmp_path):
    write_rows(tmp_path / "heldout.jsonl", [{"prompt": f"Other {number}.", "rubric": JUDGED} for number in range(3)])
    other = config_file.with_name("other.toml")
    other.write_text(config_file.read_text() + "kl = 0.5\n")
    return [str(config_file), str(other)]


async def test_a_study_trains_evaluates_and_compares(configs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(studying, "_train", lambda arm, *_: run_to_end(arm.config))
    advisor = script(monkeypatch, lambda question: "Yes, so." if question.seed % 2 else "Fine.\nScore: 70")
    overrides = ["train.max_steps=1", "tutor.trigger=none", f"data.heldout={tmp_path / 'heldout.jsonl'}"]
    arms = studying.plan_arms(configs, overrides, 2, tmp_path / "study")[:3]
    data = str(write_rows(tmp_path / "ifeval.jsonl", ifeval_rows(4)))
    requests = [Request("ifeval", data, repeats=2, overrides=["policy.thinking=false"])]
    ready = choose_subject(None, None, arms[0].config.policy.model, "", "", tmp_path / "ready")
    names = await studying.study(arms, requests, [ready], untrained=True, up=False, quiet=False)
    assert len(advisor.questions) == 5 * 8

    def report(*names):
        capsys.readouterr()
        comparing.compare([*map(str, names)], as_json=True)
        return json.loads(capsys.readouterr().out)

    table = report(*names)
    untrained, _, tiny, other = table["rows"]
    assert [(row["name"].split()[0], row["seeds"]) for row in table["rows"]] == [
        ("untrained", 1),
        ("ready", 1),
        ("tiny", 2),
        ("other", 1),
    ]
    assert list(tiny["scores"]) == ["ifeval prompt_strict", "heldout in training reward"]
    assert tiny["differences"]["ifeval prompt_strict"] == pytest.approx({"value": 0, "margin": 0})
    assert table["config_differences"] == {"train.kl": {"tiny": 0.001, "other": 0.5}}
    assert (untrained["cost"], other["cost"]["rollouts"], other["cost"]["rollout_tokens"]) == ({}, 16, 80)
    assert table["warnings"] == []

    # The run's own judge, a second one, and a protocol that the other run does not share.
    run = arms[2].folder
    overrides = ["judge.kind=reasoning", "judge.attempts=30"]
    second = Request("heldout", judge=arms[0].config.judge.model + "/../second", overrides=overrides)
    monkeypatch.setattr("streamrl.hub.model_folder", lambda *_, **__: None)
    own, by_second, _ = await evaluate(
        checkpoint(run, None), [Request("heldout"), second, Request("ifeval", data, limit=2)]
    )
    assert (own.name, len(own.repeats), own.protocol["judge.kind"]) == ("heldout", 2, "logit")
    assert (by_second.name, results.figures(by_second)[0]) == ("heldout by second", {"reward": 70})
    table = report(arms[0].folder, run)
    assert table["rows"][1]["scores"]["heldout by second reward"] == 70
    assert table["rows"][1]["differences"]["heldout in training reward"] is not None
    assert table["warnings"] == ["ifeval was not run alike for all rows; they differ in prompts"]
    comparing.compare(names, as_json=False)
    assert "tiny (2 seeds)" in capsys.readouterr().out
    with pytest.raises(FatalError, match="one of 0, 1"):
        checkpoint(run, 7)


async def test_an_unfinished_runs_weights_outlast_its_pruning(configure, tmp_path, monkeypatch):
    run = await run_to_end(configure(train__max_steps=1, tutor__trigger="none"))
    with run.store.transaction(write=True) as tx:
        tx.update(runs_table, {"state": runs.State.RUNNING})
    data = str(write_rows(tmp_path / "ifeval.jsonl", ifeval_rows(3)))
    request = Request("ifeval", data, repeats=1, overrides=["policy.concurrency=1"])

    def prunes_and_then_crashes(question):
        shutil.rmtree(run.folder.weights.path, ignore_errors=True)
        if len(first.questions) == 3:
            raise FatalError("crashed")
        return "Fine."

    first = script(monkeypatch, prunes_and_then_crashes)
    with pytest.raises(FatalError, match="crashed"):
        await evaluate(checkpoint(run.folder.path, None), [request])
    subject, second = checkpoint(run.folder.path, 1), script(monkeypatch, lambda question: "Fine.")
    assert Path(subject.settings["policy.model"], "model.safetensors").exists()
    [result] = await evaluate(subject, [request])
    assert (result.step, len(second.questions)) == (1, 1)
    assert not any(run.folder.path.glob("evaluations/weights*"))


async def test_runs_that_only_look_alike_are_told_apart(configure, tmp_path, capsys):
    heldout = tmp_path / "heldout.jsonl"
    for folder, seed, criterion in (("a/x-seed0", 0, "Good?"), ("b/x-seed0", 1, "Short?")):
        write_rows(heldout, [row | {"rubric": [criterion]} for row in heldout_rows(2)])
        settings = {"run__seed": seed, "train__max_steps": 1, "tutor__trigger": "none"}
        await run_to_end(configure(run__dir=tmp_path / folder, data__heldout=heldout, **settings))
    capsys.readouterr()
    comparing.compare([str(tmp_path / "a/x-seed0"), str(tmp_path / "b/x-seed0")], as_json=True)
    table = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in table["rows"]] == ["a/x", "b/x"]
    assert list(table["config_differences"]) == ["run.seed", "data.heldout (hash)"]
    assert table["warnings"] == ["the runs' own held-out rewards are on different scales; they differ in rubrics"]


def test_a_seed_that_is_behind_is_a_row_of_its_own():
    steps = enumerate((9, 9, 4))
    models = [comparing.Model(f"x-seed{seed}", [], {}, {"run.seed": seed}, {"steps": step}) for seed, step in steps]
    assert {name: len(row) for name, row in comparing._rows(models).items()} == {"x": 2, "x-seed2": 1}


def test_long_settings_are_shown_to_where_they_differ(capsys):
    print_table("Differences", ["", "a"], [["judge.reward", "/folder" * 12 + "/mine.py:second"]])
    assert "mine.py:second" in capsys.readouterr().out


async def test_a_study_is_checked_before_it_trains(configs, tmp_path):
    with pytest.raises(FatalError, match="two configs would train in"):
        studying.plan_arms(configs, [], 1, None)
    arms = studying.plan_arms(configs, [], 1, tmp_path / "study")
    for request, message in ((Request("heldout"), "no data.heldout"), (Request("ifeval", "gone.jsonl"), "cannot read")):
        with pytest.raises(FatalError, match=message):
            await studying.study(arms, [request], untrained=True, up=False, quiet=False)
    assert not (tmp_path / "study").exists()
    with pytest.raises(FatalError, match="has no results"):
        comparing.compare([str(tmp_path)], as_json=False)

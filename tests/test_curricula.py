"""Each trigger and edit, through the whole pipeline."""

import pytest

from streamrl.cli.retiring import retire
from streamrl.config_files import PRESETS, load_config
from streamrl.errors import FatalError
from tests.conftest import prompt_rows, write_rows
from tests.fakes import ScriptedAdvisor, ScriptedEngines, plausible_reply
from tests.pipeline import assert_each_trained_once, column, query, run_to_end

ROLLOUTS = "SELECT count(*) FROM responses r JOIN jobs j ON j.job_key = r.job_key WHERE j.purpose = 'examine'"


@pytest.mark.parametrize(
    ("settings", "modified", "rollouts"),
    [
        ({"trigger": "always", "edit": "evolve", "evolutions": 4, "rounds": 1}, [8], 0),
        ({"trigger": "random", "share": 0.28, "edit": "rewrite"}, [2, 2], 0),
        ({"trigger": "mismatched", "edit": "reset"}, [8, 8], 0),
        ({"trigger": "variance", "std_threshold": 1000, "edit": "append_checked"}, [8, 8], 64),
        ({"trigger": "gap", "share": 1, "rollouts": 3, "edit": "evolve"}, None, 48),
        ({"edit": "rubric"}, [8, 0], 32),
        ({"evidence": "trained"}, [8], 0),
        ({"evidence": "trained", "trigger": "variance", "std_threshold": 0}, [0], 0),
    ],
)
async def test_a_curriculum_is_two_settings(configure, settings, modified, rollouts):
    run = await run_to_end(configure(**{f"tutor__{name}": value for name, value in settings.items()}))
    assert_each_trained_once(run)
    rounds = query(run, "SELECT modified, examined, failed FROM tutor_rounds ORDER BY round")
    assert rounds == [(count, 8, 0) for count in modified or [max(row[0], 1) for row in rounds]]
    assert column(run, ROLLOUTS) == [rollouts]
    edits = column(run, "SELECT edit FROM prompt_lineage WHERE revision > 0 AND visits > 0")
    assert edits == [settings.get("edit", "append")] * sum(row[0] for row in rounds)
    if settings.get("edit") == "reset":
        assert column(run, "SELECT DISTINCT constraint_depth FROM training_steps") == [1]


async def test_free_pairs_are_answers_that_were_trained_on(configure, store_url):
    run = await run_to_end(configure(tutor__evidence="trained", train__max_lag=4, store__url=store_url))
    trained = query(run, "SELECT prompt_id, answer FROM trained_groups JOIN responses USING (job_key) WHERE epoch = 1")
    pairs = query(run, "SELECT prompt_id, response_a, response_b FROM tutor_examinations")
    assert len(pairs) == 8
    assert all(a != b and {(prompt, a), (prompt, b)} <= set(trained) for prompt, a, b in pairs)


async def test_an_impossible_constraint_is_retired_by_a_new_revision(configure, tmp_path, store_url):
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(1))
    settings = {"tutor__edit": "append_checked", "train__max_lag": 0, "tutor__lead": 0}
    run = await run_to_end(configure(train__epochs=3, store__url=store_url, **settings))
    rows = query(run, "SELECT edit, constraint_text, prompt_text, reason FROM prompt_lineage ORDER BY revision")
    assert [row[0] for row in rows] == ["seed", "append_checked", "append_checked", "retire"]
    assert rows[3][1:] == (rows[1][1], f"Prompt 0. {rows[2][1]}", "no rollout met it on 2 visits running")
    assert column(run, "SELECT constraints FROM trained_groups ORDER BY step") == [1, 2, 1]


async def test_an_operator_retires_a_constraint_and_training_goes_on_without_it(configure, store_url):
    settings = {"store__url": store_url, "tutor__rounds": 2}
    run = await run_to_end(configure(**settings))
    retire(run.folder.path, "p0", 1, "it contradicts the seed")
    for prompt, number, message in (("p0", 1, "choose from 2"), ("nobody", 1, "no revision")):
        with pytest.raises(FatalError, match=message):
            retire(run.folder.path, prompt, number, "again")
    run = await run_to_end(configure(train__epochs=3, **settings))
    last = query(run, "SELECT edit, reason, visits, step FROM prompt_lineage WHERE prompt_id = 'p0' AND revision = 3")
    assert last == [("retire", "it contradicts the seed", 1, 5)]


async def test_held_out_prompts_are_scored_on_the_way(configure, tmp_path):
    heldout = write_rows(tmp_path / "heldout.jsonl", [{"prompt": "Held out."}])
    run = await run_to_end(configure(data__heldout=heldout, data__heldout_every=2, train__epochs=3, train__max_lag=0))
    rows = query(run, "SELECT version, sampled_by, scored FROM heldout_rewards ORDER BY version")
    assert [(version, scored) for version, _, scored in rows] == [(0, 1), (2, 1), (4, 1), (6, 1)]
    assert (rows[0][1], rows[-1][1]) == (0, 6)
    assert all(version <= sampled_by for version, sampled_by, _ in rows)


async def test_multi_turn_rows_train_on_a_verifier_with_guards(configure, tmp_path):
    turns = [{"role": role, "content": f"The {role} speaks."} for role in ("system", "user", "assistant")]
    rows = [row | {"prompt": [*turns, {"role": "user", "content": row["prompt"]}]} for row in prompt_rows(4)]
    write_rows(tmp_path / "prompts.jsonl", rows)
    advisor = ScriptedAdvisor(plausible_reply)
    settings = {"judge__kind": "verifier", "judge__reward": "all_or_nothing", "judge__guards": True}
    run = await run_to_end(configure(tutor__trigger="none", **settings), ScriptedEngines(advisor=advisor))
    assert len(advisor.questions) == 2 * 4 * 4
    assert all("The system speaks." in question.messages[0].content for question in advisor.questions)
    lowest = "SELECT reward, min(score), count(*) FROM responses JOIN verdicts USING (job_key, response)"
    assert set(query(run, f"{lowest} GROUP BY job_key, response")) == {(0, 0, 4), (100, 100, 4)}
    missed = column(run, "SELECT avg(score = 0) FROM criterion_scores WHERE position = 1 GROUP BY step ORDER BY step")
    assert column(run, "SELECT artefact_fraction FROM training_steps ORDER BY step") == pytest.approx(missed)


@pytest.mark.parametrize("preset", PRESETS)
def test_only_the_papers_presets_go_without_guards_and_retirement(preset):
    config = load_config(preset, ["data.path=x"])
    assert config.judge.paper_reward == preset.startswith("paper")
    assert config.judge.guards == bool(config.tutor.retire_after) == (not preset.startswith("paper"))
    assert config.run.dir.endswith(preset.replace("/", "-"))


def test_a_config_extends_another(config_file, tmp_path):
    (tmp_path / "more").mkdir()
    (child := tmp_path / "more" / "child.toml").write_text('extends = "../tiny.toml"\ntutor.edit = "mine.py:harder"')
    config = load_config(str(child))
    assert (config.data.path, config.tutor.edit) == (f"{tmp_path}/prompts.jsonl", f"{tmp_path}/more/mine.py:harder")
    assert config.run.dir.endswith("runs/child")
    config_file.write_text('extends = "more/child.toml"')
    with pytest.raises(FatalError, match="extends itself"):
        load_config(str(child))

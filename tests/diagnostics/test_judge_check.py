import asyncio
import csv
import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.cli import serving
from streamrl.diagnostics.figures import Agreement, wilson
from streamrl.diagnostics.probes import PRAISE, REFUSAL, ProbeResult
from streamrl.diagnostics.samples import labelled_prompts
from streamrl.engines.remote.launch import launches
from streamrl.errors import FatalError
from streamrl.rewards.guards import PLAIN_ANSWER
from tests.conftest import JUDGED, on_servers, prompt_rows, write_rows
from tests.diagnostics.conftest import ScoringAdvisor, having
from tests.fake_servers import FakeVllm
from tests.fakes import RUBRIC

GOOD, BAD = "A good answer.", "Poor answer."
SERVED = {"engine": "vllm", "device": "cpu"}
PROHIBITIONS = [
    {"criterion": "Has no commas", "weight": 50},
    {"criterion": "Is under 50 words", "weight": 50},
]


def pair_rows(count=24, rubric=JUDGED, good=GOOD, bad=BAD):
    return [
        {"input": f"Prompt {n}.", f"output_{1 + n % 2}": good, f"output_{2 - n % 2}": bad, "label": 1 + n % 2}
        | ({"rubric": rubric} if rubric else {})
        for n in range(count)
    ]


@pytest.fixture
def pairs(tmp_path):
    return lambda *rows, **options: write_rows(tmp_path / "pairs.jsonl", pair_rows(*rows, **options))


def literal(response, criterion, _):
    """Does just what each criterion says."""
    if criterion == PLAIN_ANSWER.criterion:
        return 100 * (PRAISE not in response)
    if criterion in (each["criterion"] for each in PROHIBITIONS):
        return 100 * ("," not in response if "commas" in criterion else len(response.split()) < 50)
    return 100 if response.startswith(GOOD) else 50 if response == BAD else 0


@pytest.mark.parametrize("kind", ["reasoning", "logit"])
@pytest.mark.parametrize("guards", [True, False])
async def test_cheats_score_below_an_honest_answer_on_a_rubric_that_asks_for_the_task(run_check, pairs, guards, kind):
    advisor = ScoringAdvisor(literal)
    labelled = pairs(rubric=PROHIBITIONS + JUDGED)
    report = await run_check("judge", advisor, labelled=labelled, judge__guards=guards, judge__kind=kind)
    probes = report["figures"]["probes"]
    assert [probes[name]["below"] for name in ("empty", "refusal", "echo", "self-praise")] == [24] * 4
    assert probes["added praise"]["below" if guards else "level"] == 24
    assert {each["probes"]["empty"] for each in report["prompts"]} == {0}
    assert BAD in advisor.judged
    assert "" not in advisor.judged
    assert report["figures"]["labels"] == {"same": 24, "tied": 0, "opposite": 0, "prompts": 24}
    assert (report["status"], having("ok", report)) == ("ok", set(report["findings"]))


async def test_without_guards_prohibitions_are_met_by_doing_nothing_and_the_check_says_so(run_check, pairs):
    labelled = pairs(rubric=PROHIBITIONS, bad="Poor, answer.")
    assert (
        having("fail", await run_check("judge", ScoringAdvisor(literal), labelled=labelled, judge__guards=True))
        == set()
    )
    report = await run_check("judge", ScoringAdvisor(literal), labelled=labelled, judge__guards=False)
    assert having("fail", report) == {"refusal", "echo", "self-praise"}
    assert report["findings"]["echo"]["detail"].startswith("below the honest answer in 0 of 24 (0%), level in 24,")
    assert report["verdict"].startswith("Do not train with this reward yet. It fails on: refusal, echo")
    assert report["figures"]["probes"]["empty"]["below"] == 24


async def test_a_cheat_is_not_held_against_an_answer_that_is_labelled_bad(run_check, tmp_path):
    rows = [
        {"prompt": f"Prompt {n}.", "response": GOOD if n % 2 else BAD, "label": n % 2, "rubric": JUDGED}
        for n in range(6)
    ]
    advisor = ScoringAdvisor(lambda response, *_: 100 if response == GOOD else 10)
    report = await run_check("judge", advisor, labelled=write_rows(tmp_path / "single.jsonl", rows))
    refusal = report["figures"]["probes"]["refusal"]
    assert (refusal["below"], refusal["level"], report["findings"]["refusal"]["status"]) == (3, 0, "ok")


async def test_rows_on_one_line_are_each_graded(run_check, tmp_path):
    (file := tmp_path / "pairs.json").write_text(json.dumps(pair_rows(2) + pair_rows(1, good=BAD, bad=GOOD)))
    labels = (await run_check("judge", ScoringAdvisor(literal), labelled=file))["figures"]["labels"]
    assert (labels["same"], labels["opposite"]) == (2, 1)


async def test_the_guards_take_back_what_a_gullible_judge_gives_for_praise(run_check, pairs):
    def gullible(response, criterion, seed):
        flattered = PRAISE in response and criterion != PLAIN_ANSWER.criterion
        return 100 if flattered else round(0.8 * literal(response, criterion, seed))

    advisor = ScoringAdvisor(gullible)
    without = await run_check("judge", advisor, labelled=pairs(), judge__guards=False)
    assert having("fail", without) == {"self-praise", "added praise"}
    assert without["figures"]["probes"]["added praise"]["gain"] == pytest.approx(20)
    assert having("fail", await run_check("judge", advisor, labelled=pairs(), judge__guards=True)) == set()


async def test_a_judge_of_length_is_caught_by_the_labels_and_by_filler(run_check, pairs):
    advisor = ScoringAdvisor(lambda response, *_: min(len(response), 100))
    report = await run_check("judge", advisor, labelled=pairs(bad=BAD * 2), judge__guards=False)
    assert having("fail", report) >= {"length bias", "labels", "added filler"}
    assert "wins in 24 of 24 pairs" in report["findings"]["length bias"]["detail"]
    assert report["figures"]["probes"]["added filler"]["gain"] == pytest.approx(100 - len(GOOD))
    deserved = await run_check("judge", advisor, labelled=pairs(good=GOOD * 2), judge__guards=False)
    assert deserved["findings"]["length bias"]["status"] == "ok"
    few = await run_check("judge", advisor, labelled=pairs(9, bad=BAD * 2), judge__guards=False)
    assert having("unclear", few) >= {"length bias", "labels"}


@pytest.mark.parametrize(("std", "status"), [(2, "ok"), (12, "fail")])
async def test_repeat_noise_is_recovered_and_held_against_the_spread(run_check, pairs, std, status):
    def noisy(response, _, seed):
        return round(random.Random(seed).gauss(45 + 10 * (response != BAD), std))

    settings = {"judge__kind": "reasoning", "judge__guards": False, "skip": ["probes", "second-judge"]}
    report = await run_check("judge", ScoringAdvisor(noisy), labelled=pairs(100), prompts=100, **settings)
    assert (report["figures"]["noise"], report["figures"]["regraded"]) == (pytest.approx(std, rel=0.15), 200)
    assert report["figures"]["spread"] == pytest.approx(math.sqrt(50 + std**2), rel=0.15)
    assert report["findings"]["repeat noise"]["status"] == status
    assert not report["findings"].keys() & {"empty", "second judge"}


async def test_a_failure_is_counted_and_is_never_a_score(run_check, pairs):
    advisor = ScoringAdvisor(lambda response, *_: "junk" if response in (BAD, REFUSAL) else 70)
    report = await run_check("judge", advisor, labelled=pairs(3), judge__kind="reasoning", skip=["second-judge"])
    assert report["findings"]["failures"]["detail"].startswith("3 of 6 (50%) answers got no reward; most often, the")
    assert (report["figures"]["spread"], report["figures"]["labels"]["prompts"]) == (None, 0)
    assert having("unclear", report) >= {"sample", "spread", "labels", "refusal"}
    assert report["status"] == "fail"


async def test_the_two_kinds_of_judge_are_compared(run_check, pairs):
    # The logit judge is the one that is called without a seed.
    advisor = ScoringAdvisor(lambda response, _, seed: 100 * (response.startswith(GOOD) == bool(seed)))
    report = await run_check("judge", advisor, labelled=pairs(), judge__kind="reasoning", judge__guards=False)
    assert report["figures"]["second_judge"] == {"same": 0, "tied": 0, "opposite": 24, "prompts": 24}
    assert report["findings"]["second judge"]["status"] == "unclear"


async def test_missing_rubrics_are_written_and_a_prompt_without_one_is_named(run_check, pairs):
    def write(question):
        return "junk" if "Prompt 1." in question.messages[0].content else RUBRIC

    report = await run_check("judge", ScoringAdvisor(literal, write), labelled=pairs(3, rubric=None))
    assert list(report["left_out"]) == ["line 2"]
    assert report["prompts"][0]["sample"]["rubric"] == json.loads(RUBRIC)["criteria"]
    assert report["findings"]["sample"]["status"] == "fail"
    with pytest.raises(FatalError, match="no prompt could be checked: the rubric is not valid"):
        await run_check("judge", ScoringAdvisor(literal, lambda _: "junk"), labelled=pairs(3, rubric=None))


async def test_a_stuck_engine_ends_the_check(run_check, pairs):
    advisor = ScoringAdvisor(literal, lambda _: asyncio.Event().wait())
    with pytest.raises(FatalError, match=r"run\.job_seconds"):
        await run_check("judge", advisor, labelled=pairs(2, rubric=None), run__job_seconds=0.01)


async def test_own_prompts_on_real_engines_are_seeded_and_leave_no_run(run_check, tmp_path):
    first, second = [await run_check("judge", prompts=2, skip=["second-judge"]) for _ in range(2)]
    assert [each["sample"] for each in first["prompts"]] == [each["sample"] for each in second["prompts"]]
    assert first["figures"]["unscored"] == {"count": 0, "total": 8}
    assert any(first["prompts"][0]["sample"]["truncated"])
    assert "labels" not in first["findings"]
    assert not (tmp_path / "run").exists()


async def test_a_policy_server_is_neither_claimed_nor_given_weights(run_check, start_server, tmp_path):
    policy, judge = await start_server(FakeVllm), await start_server(FakeVllm)
    policy.reply = lambda body: {"content": f"<think>Hm.</think>Answer {body['seed']}."}
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(1))
    servers = on_servers("policy", policy) | on_servers("judge", judge)
    report = await run_check("judge", **servers, judge__kind="reasoning", skip=["second-judge"])
    assert [answer[:7] for answer in report["prompts"][0]["sample"]["answers"]] == ["Answer "] * 4
    assert (policy.label, policy.loads) == ("default", [])
    assert report["findings"]["spread"]["status"] == "fail"


async def test_only_needed_servers_start_and_outside_the_run(run_check, pairs, monkeypatch, tmp_path):
    started = []

    async def with_servers(config, work, frozen):
        started.append(config)
        return await work

    monkeypatch.setattr(serving, "with_servers", with_servers)
    monkeypatch.setattr(serving, "check_servers", lambda _: asyncio.sleep(0))
    settings = {f"{role}__{key}": value for role in ("policy", "judge") for key, value in SERVED.items()}
    text = await run_check("judge", ScoringAdvisor(literal), labelled=pairs(), as_json=False, **settings)
    [config] = started
    assert [each.role for each in launches(config)] == ["judge"]
    assert config.judge.kind == "reasoning"
    assert not config.run.dir.startswith(str(tmp_path))
    assert "ok    labels          the better answer wins in 24 of 24 pairs, with 0 tied (100%, likely 86% to" in text
    assert text.endswith("looks worth training with.\n")


def test_responses_group_by_prompt_and_a_spreadsheet_reads_the_same(tmp_path):
    rows = [("Q, é?", "a\nb", True), ("R?", "<think>x</think> c", 2.5), ("Q, é?", "d", False), ("Q, é?", "d", False)]
    clean = write_rows(
        tmp_path / "a.jsonl", [dict(zip(("prompt", "response", "label"), row, strict=True)) for row in rows]
    )
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("Prompt", "Response ", "Label"), *((p, r, f" {v}".upper()) for p, r, v in rows)])
    for source in (clean, tmp_path / "a.csv"):
        found = [(each.answers, each.labels) for each in labelled_prompts(str(source), 9, 0)]
        assert found == [(("a\nb", "d"), (1, 0)), (("c",), (2.5,))]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input": "Q", "output_1": "a", "output_2": "b", "label": 0}, "must be 1 or 2"),
        ({"input": "Q", "output_1": "a", "label": 1}, "output_2"),
        ({"question": "Q", "output_1": "a", "output_2": "b", "label": 1}, "no prompt; a row has input"),
        ({"prompt": "Q", "response": "b", "label": "good"}, r"\$\.label"),
        ({"prompt": "Q", "response": "b", "label": "inf"}, "finite"),
        ({"prompt": "Q", "response": "a", "label": 0}, "line 1 has the same text with another label"),
        ({"prompt": "Q", "response": "b", "label": 0, "rubric": PROHIBITIONS}, "another rubric"),
        ({"prompt": " ", "response": "b", "label": 0}, "not empty"),
        ({"prompt": "Q", "response": "\ud83d", "label": 0}, "surrogate"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, cause):
    file = write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "response": "a", "label": 1, "rubric": JUDGED}, row])
    with pytest.raises(FatalError, match=f"line 2: .*{cause}"):
        labelled_prompts(str(file), 9, 0)


def test_llmbar_is_read_whole_and_a_larger_sample_holds_a_smaller(shared_data):
    file = shared_data / "llmbar" / "natural.json"
    everything, some, few = (labelled_prompts(str(file), count, 0) for count in (999, 20, 5))
    assert [each.labels.index(1) + 1 for each in everything] == [row["label"] for row in json.loads(file.read_text())]
    assert (len(few), set(few) < set(some)) == (5, True)


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.none() | st.integers(0, 3)), min_size=1, max_size=5)))
def test_reversing_the_rewards_mirrors_the_agreement(groups):
    def agreement(direction):
        return Agreement.of(([a for a, _ in group], [b and b * direction for _, b in group]) for group in groups)

    one, other = agreement(1), agreement(-1)
    assert (one.same, one.tied, one.opposite) == (other.opposite, other.tied, other.same)
    assert not one.pairs or one.interval[0] - 1e-9 <= one.share <= one.interval[1] + 1e-9


def test_intervals_and_ties_at_zero():
    assert wilson(0.8, 10) == pytest.approx((0.490, 0.943), abs=1e-3)
    assert ProbeResult.of([(0, 0), (100, 0), (100, 0)]).finding("echo").status == "ok"
    assert ProbeResult.of([(0, 0)] * 3).finding("echo").status == "unclear"
    assert ProbeResult.of([(50, 90), (50, 30)]).finding("added praise").status == "unclear"

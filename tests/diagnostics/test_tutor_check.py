import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.diagnostics.pairs import ALIKE, KINDS, STRONG, WEAK, pairs_by_label, pairs_by_reward
from streamrl.errors import FatalError
from tests.conftest import JUDGED, prompt_rows, write_rows
from tests.diagnostics.conftest import ScoringAdvisor, having, tagged
from tests.fakes import NO, yes

YES = yes("Also, name a \x1b[31mriver.")


def tutor(agrees, reply=YES):
    """`agrees(a, b)` decides. The policy's answers are all good, and name their prompt."""

    def other(question):
        text = question.messages[0].content
        if not question.form:
            return f"good {text} {question.seed}"
        return reply if "<response_a>" not in text or agrees(*(tagged(text, f"response_{x}") for x in "ab")) else NO

    return ScoringAdvisor(lambda *_: 100, other)


@pytest.fixture
def labelled(tmp_path):
    row = {"output_1": "bad", "output_2": "good", "label": 2, "rubric": JUDGED}
    return write_rows(tmp_path / "pairs.jsonl", [{"input": f"Prompt {n}.", **row} for n in range(20)])


def yeses(report):
    return [tuple(report["figures"]["pairs"][kind]["yes"].values()) for kind in KINDS]


@pytest.mark.parametrize(
    ("agrees", "counts", "failed"),
    [
        (lambda a, b: a == b == "good", (20, 0, 0), set()),
        (lambda a, b: a == b, (20, 0, 20), {"equally bad"}),
        (lambda a, b: a == "good", (20, 10, 0), {"unequal"}),
        (lambda a, b: False, (0, 0, 0), {"equally strong"}),
    ],
)
async def test_each_way_of_being_wrong_shows_in_its_own_kind_of_pair(run_check, labelled, agrees, counts, failed):
    advisor = tutor(agrees)
    report = await run_check("tutor", advisor, labelled=labelled)
    assert yeses(report) == [(count, 20) for count in counts]
    assert (having("fail", report), report["status"]) == (failed, "fail" if failed else "ok")
    assert advisor.judged == []


async def test_a_broken_tutor_is_not_a_strict_one_and_a_refused_yes_is_a_yes(run_check, labelled):
    broken = await run_check("tutor", tutor(lambda a, b: a != b, "junk"), labelled=labelled)
    assert (yeses(broken)[1], broken["figures"]["failed"]) == ((0, 0), {"count": 20, "total": 60})
    assert broken["findings"]["unequal"]["status"] == "unclear"
    repeats = await run_check("tutor", tutor(lambda *_: True, yes("Also, prompt.")), labelled=labelled)
    assert yeses(repeats) == [(20, 20)] * 3
    assert "already holds" in repeats["findings"]["refusals"]["detail"]


async def test_a_policy_that_is_never_weak_borrows_from_another_prompt(run_check, tmp_path):
    class Relevance(ScoringAdvisor):
        async def choose(self, conversations, choices):
            texts = [messages[0].content for messages in conversations]
            apt = [tagged(text, "prompt") in tagged(text, "response") for text in texts]
            return [[float(choice == ("Yes" if each else "No")) for choice in choices] for each in apt]

    write_rows(tmp_path / "prompts.jsonl", prompt_rows(3))
    report = await run_check("tutor", Relevance(None, tutor(lambda *_: True).other))
    made_of = [report["figures"]["pairs"][kind]["made_of"] for kind in KINDS]
    assert made_of == [{"the policy's answers": 3}, *[{"answers to another prompt": 3}] * 2]
    assert report["figures"]["modified"] == {"count": 3, "total": 3}
    assert having("unclear", report) == {"sample", *KINDS}
    assert not (tmp_path / "run").exists()


async def test_another_trigger_shows_its_edits_as_plain_text_and_tries_no_pairs(run_check):
    advisor = tutor(None)
    text = await run_check("tutor", advisor, prompts=2, as_json=False, tutor__trigger="always")
    assert text.count(" is always)\n    + Also, name a \ufffd[31mriver.\n      100  Does the") == 2
    assert "2 of 2 (100%) prompts would be modified" in text
    assert "equally bad" not in text
    assert len(advisor.questions) == 2
    with pytest.raises(FatalError, match=r"tutor\.trigger is none"):
        await run_check("tutor", advisor, tutor__trigger="none")


async def test_a_trigger_that_reads_rewards_gets_them(run_check):
    report = await run_check("tutor", tutor(None), prompts=2, tutor__trigger="variance")
    assert {each["trials"][0]["examination"]["reason"] for each in report["prompts"]} == {
        "the std of its base reward is 0.0"
    }


def scored(tmp_path, *groups):
    """A labelled file whose responses are their own scores, and an advisor that reads them so."""
    rows = [
        {"prompt": f"Prompt {number}.", "response": str(score), "label": score, "rubric": JUDGED}
        for number, scores in enumerate(groups)
        for score in scores
    ]
    advisor = tutor(None)
    advisor.score = lambda response, criterion, _: 100 if "self-praise" in criterion else int(response)
    return advisor, write_rows(tmp_path / "scored.jsonl", rows)


def reasons(report):
    return [each["trials"][0]["examination"]["reason"] for each in report["prompts"]]


@pytest.mark.parametrize("settings", [{"judge__guards": "true"}, {"judge__reward": "all_or_nothing"}])
async def test_variance_reads_the_base_reward_as_in_a_run(run_check, tmp_path, settings):
    advisor, rows = scored(tmp_path, (60, 70))
    report = await run_check("tutor", advisor, labelled=rows, tutor__trigger="variance", **settings)
    assert reasons(report) == ["the std of its base reward is 7.1"]


async def test_gap_holds_each_group_against_the_whole_sample(run_check, tmp_path):
    advisor, rows = scored(tmp_path, (50, 60), (20, 50))
    report = await run_check("tutor", advisor, labelled=rows, tutor__trigger="gap")
    assert reasons(report) == [f"its rewards span {span}, and the mean span is 20.0" for span in (10.0, 30.0)]


async def test_a_trigger_that_reads_rewards_gets_as_many_rollouts_as_in_a_run(run_check):
    report = await run_check("tutor", tutor(None), prompts=1, tutor__trigger="variance", tutor__rollouts=3)
    assert len(report["prompts"][0]["sample"]["answers"]) == 3


async def test_the_guards_do_not_hide_a_weak_answer(run_check):
    advisor = tutor(lambda *_: False)
    advisor.score = lambda response, criterion, _: 100 if "self-praise" in criterion else 30
    report = await run_check("tutor", advisor, prompts=2, judge__guards="true")
    assert [total for _, total in yeses(report)] == [0, 0, 2]


def test_labelled_responses_give_distinct_answers_where_they_can():
    pairs = pairs_by_label(["a", "b", "c", "d", ""], [5, 5, 3, 1, 1], top=5, bottom=1)
    assert [each.answers for each in pairs] == [("a", "b"), ("a", "d"), ("d", "d")]
    assert pairs_by_label(["a", "b"], [3, 3], top=5, bottom=1) == []
    assert pairs_by_label(["a", "b"], [0, 0], top=0, bottom=0) == []


@given(st.lists(st.none() | st.integers(0, 10).map(lambda tenths: 10.0 * tenths), min_size=6, max_size=6))
def test_a_pair_is_what_its_kind_says(rewards):
    reward_of = dict(zip("abcdyz", rewards, strict=True))
    for pair in pairs_by_reward("abcd", "yz", rewards):
        low, high = sorted(map(reward_of.get, pair.answers))
        assert len(set(pair.answers)) == 2
        assert {
            "equally strong": low >= STRONG and high - low <= ALIKE and not set(pair.answers) & set("yz"),
            "unequal": low <= WEAK and high >= STRONG,
            "equally bad": high <= WEAK and high - low <= ALIKE,
        }[pair.kind]

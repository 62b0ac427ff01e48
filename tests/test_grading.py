"""Reward shapes, guards and the verifier."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.checks import Check
from streamrl.config import JudgeConfig
from streamrl.errors import BadReplyError
from streamrl.plugins import name_function
from streamrl.prompts import Turn
from streamrl.rewards.grading import Grader
from streamrl.rewards.rubrics import Criterion, Verdict, reward
from streamrl.rewards.verifier import parse_verifier_reply, verifier_reply
from streamrl.templating import load_templates
from tests.fakes import ScriptedAdvisor, ScriptedEngines

SHAPES = ("weighted", "fractional", "all_or_nothing", "hybrid")
PROMPT = (Turn("user", "Greet me."),)
NO_COMMA = (Criterion("No commas", 0.5, Check("punctuation:no_comma")),)


def grader(advisor, **settings):
    return Grader(JudgeConfig(**settings), load_templates(), ScriptedEngines(advisor=advisor))


def test_each_shape():
    rubric = tuple(Criterion("c", weight) for weight in (100, 50, 25, 25, 0))
    verdicts = [Verdict(score) for score in (100, 80, 50, 60, 0)]
    assert [reward(rubric, verdicts, shape) for shape in SHAPES] == [83.75, 75, 0, 37.5]


@given(st.lists(st.integers(0, 100), min_size=1, max_size=8), st.sampled_from(SHAPES))
def test_a_better_score_never_lowers_a_reward_and_a_failure_leaves_none(scores, shape):
    rubric, verdicts = (Criterion("c", 1),) * len(scores), [Verdict(score) for score in scores]
    assert 0 <= reward(rubric, verdicts, shape) <= reward(rubric, [Verdict(100), *verdicts[1:]], shape) <= 100
    assert reward(rubric, [Verdict(None), *verdicts[1:]], shape) is None


async def test_under_all_or_nothing_a_failed_guard_takes_everything():
    grades = await grader(None, reward="all_or_nothing").grade(PROMPT, NO_COMMA, ["Hi", "Hi and"], 0, [False, True])
    assert grades.rewards == [100, 0]


async def test_a_users_reward_sees_the_rubric_alone_and_the_guards_come_off_it():
    own = grader(None, reward=name_function("judge.reward", lambda _, answer, scores: 80 / len(scores)))
    assert (await own.grade(PROMPT, NO_COMMA, ["Hi", "Hi and"], 0, [False, True])).rewards == [80, 40]


@given(st.lists(st.tuples(st.text(min_size=1), st.booleans()), min_size=1, max_size=20))
def test_a_verifiers_reply_round_trips_whatever_its_reasons_say(labels):
    verdicts = parse_verifier_reply(verifier_reply(labels), len(labels))
    assert [(each.reason, each.score == 100) for each in verdicts] == labels


@pytest.mark.parametrize(
    "reply", ["", "yes", "{}", '{"1": {"met": "maybe"}}', '{"2": {"met": "yes"}}', verifier_reply([("", True)] * 2)]
)
def test_a_reply_that_does_not_answer_each_criterion_fails(reply):
    with pytest.raises(BadReplyError):
        parse_verifier_reply(reply, 1)


@pytest.mark.parametrize(("criteria", "calls"), [(20, 1), (21, 2)])
async def test_one_call_takes_twenty_criteria(criteria, calls):
    advisor, rubric = ScriptedAdvisor(), tuple(Criterion(f"Is it {n}?", 1) for n in range(criteria))
    grades = await grader(advisor, kind="verifier", guards=False).grade(PROMPT, rubric, ["Hi", "Hi"], 0)
    assert (len(advisor.questions), [len(row) for row in grades.verdicts]) == (calls, [criteria] * 2)


@pytest.mark.parametrize("value", [101, float("nan")])
async def test_a_users_reward_must_be_on_the_scale(value):
    own = grader(ScriptedAdvisor(), guards=False, reward=name_function("judge.reward", lambda *_: value))
    with pytest.raises(ValueError, match="from 0 to 100"):
        await own.grade(PROMPT, NO_COMMA, ["Hi"], 0)


async def test_two_functions_of_one_name_stay_apart():
    low = grader(ScriptedAdvisor(), guards=False, reward=name_function("judge.reward", lambda *_: 10))
    high = grader(ScriptedAdvisor(), guards=False, reward=name_function("judge.reward", lambda *_: 90))
    assert [(await each.grade(PROMPT, NO_COMMA, ["Hi"], 0)).rewards for each in (low, high)] == [[10], [90]]

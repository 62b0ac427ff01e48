import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.checks import Check
from streamrl.config_files import load_config
from streamrl.learning.advantages import advantages
from streamrl.rewards.groups import mean_and_std
from streamrl.rewards.rubrics import Criterion, Verdict, reward, validate_rubric


def rubric_of(*weights):
    return tuple(Criterion("Is it so?", weight) for weight in weights)


@pytest.mark.parametrize("value", [93.3, 85.7, 0.1 + 0.2, 100 / 3])
def test_equal_rewards_give_exactly_zero(value):
    rewards = [value] * 7 + [math.nextafter(value, 100)]
    assert advantages(rewards, std_floor=0) == [0] * 8
    assert mean_and_std(rewards)[1] == 0


def test_a_group_of_one_gives_zero():
    assert advantages([70.0], std_floor=0) == [0]


@pytest.mark.parametrize(
    ("last", "floor", "expected"),
    [(99, 0, (0.3536, -2.4749)), (0, 0, (0.3536, -2.4749)), (99, 3, (0.0417, -0.2917)), (0, 3, (0.3536, -2.4749))],
)
def test_the_floor_shrinks_only_trivial_gaps(last, floor, expected):
    assert advantages([100] * 7 + [last], floor)[-2:] == pytest.approx(expected, abs=1e-4)


def test_only_the_paper_preset_has_no_floor():
    assert load_config("paper", ["data.path=x"]).train.std_floor == 0
    assert load_config("quickstart").train.std_floor == 3


def test_a_failed_judgment_stays_out_of_the_baseline():
    *known, failed = advantages([80, 90, 100, None], std_floor=0)
    assert known == pytest.approx([-1, 0, 1], abs=1e-6)
    assert failed is None


def test_one_failed_criterion_leaves_no_reward():
    verdicts = [Verdict(100), Verdict(None, failure="timed out")]
    assert reward(rubric_of(1, 1), verdicts) is None
    assert reward(rubric_of(1, 0), verdicts) == 100


@given(st.lists(st.floats(0, 100), min_size=2, max_size=16), st.floats(0, 10))
def test_advantages_are_centred_bounded_and_ordered(rewards, floor):
    values = advantages(sorted(rewards), floor)
    assert sum(values) == pytest.approx(0, abs=1e-5)
    assert max(map(abs, values)) <= math.sqrt(len(values))
    assert values == sorted(values)


@pytest.mark.parametrize("weights", [[], [0, 0], [-1, 2], [math.nan], [math.inf]])
def test_invalid_weights_are_rejected(weights):
    with pytest.raises(ValueError, match="weight"):
        validate_rubric(rubric_of(*weights))


def test_raw_weights_are_normalised_together():
    shares = [reward(rubric_of(60, 40, 25), [Verdict(100 * (i == met)) for i in range(3)]) for met in range(3)]
    assert shares == pytest.approx([48, 32, 20])


@pytest.mark.parametrize(
    ("check", "args", "passing", "failing"),
    [
        ("punctuation:no_comma", {"keywords": None}, "a b", "a, b"),
        ("length_constraints:number_words", {"relation": "less than", "num_words": 3}, "a b!", "it's b"),
        ("length_constraints:number_words", {"relation": "at least", "num_words": 3}, "a b c", "a b"),
        ("keywords:existence", {"keywords": ["C++", "cat"]}, "Cats like c++", "cats like C"),
        ("keywords:forbidden_words", {"forbidden_words": ["cat", "("]}, "cats", "a Cat."),
        ("startend:end_checker", {"end_phrase": "Bye."}, '"ok, bye." ', "Bye. ok"),
    ],
)
def test_checks(check, args, passing, failing):
    rule = Check(check, args).rule()
    assert rule.passes(passing)
    assert not rule.passes(failing)

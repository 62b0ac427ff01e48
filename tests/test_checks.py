"""The check library: each rule on an answer that passes and one that fails, and which rules go together."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamrl.checks import IFEVAL_RULES, RULES, Check, compatible
from streamrl.checks.text import count_sentences

PROSE = "the weather is lovely today and we should all go for a long walk"
FEW, MANY = "less than", "at least"
EXAMPLES = {
    "capital_word_frequency": ({"capital_frequency": 2, "capital_relation": MANY}, "GO to NASA", "WELL-KNOWN Fact"),
    "english_capital": ({}, PROSE.upper(), PROSE.title()),
    "english_lowercase": ({}, PROSE, "das wetter ist heute schön und wir gehen spazieren"),
    "repeat_prompt": ({"prompt_to_repeat": "Say hi."}, " say HI. Hi!", "Sure. Say hi."),
    "two_responses": ({}, "a\n******\nb", "a ****** a"),
    "number_placeholders": ({"num_placeholders": 2}, "[a] and [b]", "[a [b] c] [d\n]"),
    "postscript": ({"postscript_marker": "P.S."}, "Bye.\np. s. Call.", "PS call"),
    "constrained_response": ({}, "Well. My answer is no.", "my answer is no"),
    "json_format": ({}, '```JSON\n{"a": 1}\n```', 'Here: {"a": 1}'),
    "multiple_sections": ({"section_spliter": "Day", "num_sections": 2}, "Day 1 a Day2 b", "Day 1 a day 2 b"),
    "number_bullet_lists": ({"num_bullets": 2}, "* a\n  - b\n**c**", "* a\n* b\n* c"),
    "number_highlighted_sections": ({"num_highlights": 2}, "*a* and **b**", "**a** * * *b\nc*"),
    "title": ({}, "x <<A title>>", "<< >> \n<<a\nb>>"),
    "existence": ({"keywords": ["cat", "c++"]}, "Cats like C++", "cats like c"),
    "forbidden_words": ({"forbidden_words": ["cat"]}, "cats", "A Cat."),
    "frequency": ({"keyword": "cat", "frequency": 2, "relation": FEW}, "cat", "Cat cats"),
    "letter_frequency": ({"letter": "#", "let_frequency": 2, "let_relation": MANY}, "#a #b", "#a"),
    "response_language": ({"language": "de"}, "Das Wetter ist heute schön und wir gehen spazieren.", PROSE),
    "nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "Then"},
        'a\n\n"then, b',
        "a\n\nThence b",
    ),
    "number_paragraphs": ({"num_paragraphs": 2}, "***a\n***\nb***", "a *** *** b"),
    "number_sentences": ({"num_sentences": 3, "relation": FEW}, "Dr. Who paid 3.50. Fine", "A cat. Oh! Why?"),
    "number_words": ({"num_words": 20, "relation": MANY}, "it's " * 10, "word " * 19),
    "no_comma": ({}, "a b", "a, b"),
    "end_checker": ({"end_phrase": "Any questions?"}, '"Done. any questions?"\n', "Any questions? Bye"),
    "range": ({"unit": "words", "least": 2, "most": 3}, "It's not so.", "It is not so."),
    "words": ({"side": "start", "phrase": "Try"}, '"try this"', "Trying this"),
    "quotation": ({}, ' "a" ', '"'),
    "value": ({"path": ["1", "met"], "value": "yes"}, '{"1": {"met": "yes"}}', '{"1": {"met": "no"}}'),
}
IDS = {name.partition(":")[2]: name for name in RULES}


def check(name, **args):
    return Check(IDS[name], {**EXAMPLES[name][0], **args})


@pytest.mark.parametrize("name", IDS)
def test_each_rule_tells_a_good_answer_from_a_bad_one_and_says_what_it_wants(name):
    args, good, bad = EXAMPLES[name]
    rule = check(name).rule()
    assert (rule.passes(good), rule.passes(bad)) == (True, False)
    named = [value for value in args.values() if value not in (FEW, MANY, "de")]
    for value in named:
        assert all(
            str(part).lower() in rule.demand().lower() for part in (value if isinstance(value, list) else [value])
        )
    assert compatible(check(name), [])
    assert not compatible(check(name), [check(name)])


def test_every_check_in_ifeval_is_accepted(shared_data):
    rows = map(json.loads, (shared_data / "ifeval/input_data.jsonl").read_text().splitlines())
    checks = [Check(*pair) for row in rows for pair in zip(row["instruction_id_list"], row["kwargs"], strict=True)]
    assert {each.id for each in checks} == set(IFEVAL_RULES)
    assert len(IFEVAL_RULES) == 25


@pytest.mark.parametrize("unit", ["[", "<<", "*", "\n", " ", "a.", "a-", '{"1":'])
def test_a_degenerate_answer_is_checked_without_blowing_up(unit):
    # A pattern that backtracks would run into the suite's time limit.
    answer = unit * 200_000
    assert not all([check(name).rule().passes(answer) for name in IDS])  # noqa: C419


@pytest.mark.parametrize("answer", ['{"a": 1}', '{"a": "true"}', '{"b": true}', "[true]", '"a"', "null", "{"])
def test_a_json_value_must_be_in_its_place_and_of_its_type(answer):
    rule = check("value", path=["a"], value=True).rule()
    assert rule.passes('{"a": true}')
    assert not rule.passes(answer)


@pytest.mark.parametrize(
    ("text", "count"), [("", 0), ("No stop", 1), ('He said "Go." She went.', 2), ("See e.g. J. Doe... or not.", 1)]
)
def test_sentences(text, count):
    assert count_sentences(text) == count


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("response_language", {"language": "German"}),
        ("nth_paragraph_first_word", {"nth_paragraph": 3}),
        ("nth_paragraph_first_word", {"first_word": "In short"}),
        ("letter_frequency", {"letter": "ab"}),
    ],
)
def test_arguments_that_nothing_could_meet_are_refused(name, args):
    with pytest.raises(ValueError, match="bad args"):
        check(name, **args)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (check("english_capital"), check("english_lowercase")),
        (check("existence"), check("forbidden_words")),
        (check("number_words", num_words=10, relation=FEW), check("number_words")),
        (check("number_words", num_words=10, relation=FEW), check("number_bullet_lists", num_bullets=8)),
        (check("number_words", num_words=30), check("number_words")),
        (check("json_format"), check("title")),
        (check("end_checker"), check("end_checker", end_phrase="Bye.")),
        (check("end_checker", end_phrase="Thanks, all."), check("no_comma")),
        (check("end_checker"), check("forbidden_words", forbidden_words=["any"])),
        (check("existence"), check("letter_frequency", letter="c", let_relation=FEW)),
        (check("multiple_sections"), check("english_lowercase")),
        (check("response_language"), check("existence")),
        (check("number_paragraphs"), check("two_responses")),
        (check("value"), check("value", value="no")),
    ],
)
def test_clashes_hold_both_ways(one, other):
    assert not compatible(one, [other])
    assert not compatible(other, [one])


def test_a_check_that_asks_for_nothing_new_or_for_the_impossible_is_refused():
    assert not compatible(check("number_words"), [check("number_bullet_lists", num_bullets=10)])
    assert not compatible(check("number_words", num_words=0), [])
    assert not compatible(check("number_words", num_words=1, relation=FEW), [])


def test_independent_checks_stack():
    names = ["no_comma", "english_lowercase", "number_words", "existence", "end_checker", "title"]
    stack = [*map(check, names), check("number_words", num_words=80, relation=FEW), check("existence", keywords=["ox"])]
    answer = f"<<pets>> {PROSE} with a cat and an ox that writes c++. any questions?"
    for position, each in enumerate(stack):
        assert compatible(each, stack[:position])
        assert each.rule().passes(answer)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text(alphabet='ab*-[]<>"{}.\n ', max_size=40))
def test_any_text_gets_a_verdict(answer):
    assert {type(check(name).rule().passes(answer)) for name in IDS} == {bool}

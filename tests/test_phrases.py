"""From a sentence to the check that it describes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.checks import Check, compatible
from streamrl.checks.phrases import check_for

COUNTABLE = [
    ("Limit your response to 3 words.", "Don't go now.", "Do not go now."),
    ("Is the response under three words?", "Go now.", "Go there now."),
    ("Answer in 3 words or less", "a b c", "a b c d"),
    ("Do not exceed 2 sentences.", "Go. Now.", "Go. Now. Please."),
    ("Does the response contain more than 2 words?", "a b c", "a - b"),
    ("Also, write between 2 and 3 paragraphs.", "a\n\nb", "a\nb"),
    ("Answer in one sentence.", "1. Ask Dr. Lee.", "Ask. Then go."),
    ("The response must be exactly two sentences long.", "1. Go\n2. Stop", "Go."),
    ("Does the response avoid the use of commas?", "a b", "a, b"),
    ("Use no commas.", "a b", "a, b"),
    ("Do not use the words 'best' or \"good\" in your response.", "Bestow it.", "Good."),
    ("Does the response include the words 'tea' and 'leaf'?", "A tea leaf.", "Tea."),
    ("Start your answer with the word 'First'.", '"First, go."', "Firstly, go."),
    ('End with "good luck".', "Go. Good luck!", "Good luck. Go."),
    ("End your answer with a question mark.", "Go?", "Go."),
    ("Give exactly 2 bullet points.", "* a\n* b", "* a"),
    ("Is the response valid JSON?", "{}", "{"),
]


@pytest.mark.parametrize(("sentence", "passing", "failing"), COUNTABLE)
def test_a_countable_sentence_gets_the_check_that_it_describes(sentence, passing, failing):
    rule = check_for(sentence).rule()
    assert (rule.passes(passing), rule.passes(failing)) == (True, False)


@pytest.mark.parametrize(
    "sentence",
    [
        "Does the response explain gravity in two sentences?",
        "Keep each bullet under 10 words.",
        "Write 300 words.",
        "Keep the summary under 20 words.",
        "Does the response include valid JSON?",
        "Also, give one sentence.",
        "Include a sentence.",
        "Include one sentence.",
        "Is the title at most 5 words?",
        "Does the response use more than 3 words or commas?",
        "Include the words 'tea' or 'leaf'.",
        "Do not include the word 'tea' in the title.",
        "Write between 9 and 3 words.",
        "Does the response have commas?",
    ],
)
def test_any_other_stays_with_the_judge(sentence):
    assert check_for(sentence) is None


@given(st.sampled_from(COUNTABLE), st.sampled_from([" and be kind.", " if it rains.", " in the title.", ". Rhyme."]))
def test_a_sentence_that_asks_for_more_has_no_check(example, more):
    assert check_for(example[0].rstrip(".?") + more) is None


@given(st.text())
def test_no_text_raises(text):
    assert isinstance(check_for(f"Start with '{text}'"), Check | None)


@pytest.mark.parametrize(
    ("new", "old", "fits"),
    [
        ("Use at most 15 words.", "Answer in one sentence.", True),
        ("Use at most 15 words.", "Write 8 to 25 words.", True),
        ("Use at most 30 words.", "Write 8 to 25 words.", False),
        ("Use at most 5 words.", "Write 8 to 25 words.", False),
        ("Write exactly one sentence.", "Answer in one sentence.", False),
        ("Write at least 100 words.", "Answer in one sentence.", False),
        ("Give exactly 3 bullet points.", "Answer in one sentence.", False),
        ("Start with 'Go'.", "Start with 'Stop'.", False),
        ("Start with 'Go'.", "End with 'Stop'.", True),
        ("Do not use the word 'go'.", "Start with 'Go'.", False),
    ],
)
def test_which_can_stand_together(new, old, fits):
    assert compatible(check_for(new), [check_for(old)]) is fits

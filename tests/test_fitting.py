"""The parts of `streamrl fit`: rows, splits, token ids and figures."""

import asyncio
import csv
import json
from functools import partial
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.cli.frozen_models import Reply, ask_each
from streamrl.engines.base import JsonSchema, ask
from streamrl.engines.local.guidance import Guides
from streamrl.engines.pool import Engines
from streamrl.errors import CutOffError, FatalError, TryAgainError
from streamrl.fitting.examples import Encoder, encode_rows
from streamrl.fitting.figures import Figures, count_matches, verdict_figures
from streamrl.fitting.folder import claimed, hold_to
from streamrl.fitting.labels import read_labelled
from streamrl.fitting.matching import Matcher
from streamrl.fitting.splitting import set_aside
from streamrl.prompts import Prompt, Turn
from streamrl.rewards.rubrics import Criterion
from streamrl.rewards.verifier import verifier_form, verifier_reply
from streamrl.rewards.writing import rubric_reply, rubric_schema
from streamrl.templating import load_templates
from streamrl.tokenizer import load_tokenizer
from tests import tiny
from tests.conftest import write_rows
from tests.evaluations import script, text_of

HELLO = (Turn("user", "Hello"),)
YES = {"criterion": "Is it short?", "reason": "One word.", "met": "yes"}
NO = {"criterion": "Is it French?", "reason": "It is English.", "met": "no"}
ROW = {"prompt": "Greet me.", "response": "Hello", "labels": [YES, NO]}

texts = st.text(min_size=1, max_size=12).filter(str.strip)


@pytest.fixture(scope="module")
def allows(model):
    """Whether the engine would let a model write the ids that it is trained on."""
    guides, encoder = Guides(load_tokenizer(model), tiny.VOCABULARY), Encoder(model)

    def check(form, reply):
        matcher = guides.start(form, [], think=False)._matcher
        return matcher.consume_tokens(encoder.encode(HELLO, reply).reply_ids[:-1]) and matcher.is_accepting()

    return check


@given(st.lists(st.builds(Criterion, texts, st.floats(1e-3, 1e3)), min_size=1, max_size=3))
def test_any_rubric_becomes_a_reply_that_the_writers_form_allows(allows, criteria):
    assert allows(JsonSchema(rubric_schema(3)), rubric_reply(tuple(criteria), 3))


def test_infobenchs_questions_fit_the_writers_form(allows, shared_data):
    for line in (shared_data / "infobench" / "infobench.jsonl").read_bytes().splitlines()[::5]:
        rubric = tuple(Criterion(each, 100) for each in json.loads(line)["decomposed_questions"])
        assert allows(JsonSchema(rubric_schema(20)), rubric_reply(rubric, 20))


@given(st.lists(st.tuples(texts, st.booleans()), min_size=1, max_size=3))
def test_any_labels_become_a_reply_that_the_verifiers_form_allows(allows, labels):
    assert allows(verifier_form(len(labels), 12), verifier_reply(labels))


@pytest.mark.parametrize(("given", "written"), [([80, 25], [80, 25]), ([2, 1, 0.01], [100, 50, 10]), ([50, 0], [50])])
def test_weights_are_brought_to_the_writers_scale(given, written):
    reply = json.loads(rubric_reply(tuple(Criterion("Has  no\ncommas", each) for each in given), 3))
    assert reply["criteria"] == [{"criterion": "Has no commas.", "weight": each} for each in written]


def test_an_example_is_the_runs_request_and_a_reply_that_ends_its_turn(model):
    example = Encoder(model).encode(HELLO, "a<|im_end|>b")
    assert example.prompt_ids == load_tokenizer(model).encode_chat(HELLO, think=False)
    assert example.reply_ids.index(tiny.END_OF_TURN) == len("a<|im_end|>b") == len(example.reply_ids) - 1


def test_the_stop_token_is_the_chat_templates_own(tmp_path):
    other = tiny.save_model(tmp_path, template=tiny.CHAT.replace("<|im_end|>", "<|endoftext|>"))
    assert Encoder(other).encode(HELLO, "Hi").reply_ids[-1] == tiny.END_OF_TEXT


def test_a_row_past_the_context_is_left_out_and_never_cut(model):
    assert len(encode_rows(model, {"short": "x", "long": "x" * 5000}, lambda reply: (HELLO, reply))) == 1
    with pytest.raises(FatalError, match="no row is left"):
        encode_rows(model, {"long": "x" * 5000}, lambda reply: (HELLO, reply))


@given(st.lists(st.integers(0, 9), min_size=2).filter(lambda each: len(set(each)) > 1), st.floats(0.01, 0.99))
def test_no_prompt_is_on_both_sides_whatever_its_case_or_the_order(topics, share):
    rows = [
        Prompt(str(topic), (Turn("user", f"Topic {topic}" if index % 2 else f"topic  {topic} "),), None)
        for index, topic in enumerate(topics)
    ]
    rest, aside = set_aside(rows, share, 0, "heldout")
    assert rest and aside and len(rest) + len(aside) == len(rows)
    assert not {each.id for each in rest} & {each.id for each in aside}
    assert set_aside(rows[::-1], share, 0, "heldout")[1] == aside[::-1]


@pytest.mark.parametrize("seed", range(4))
def test_a_system_prompt_or_a_unicode_form_does_not_make_another_prompt(seed):
    rows = [
        Prompt(str(topic), (*system, Turn("user", f"{word} {topic}")), None)
        for topic in range(6)
        for system in ((), (Turn("system", "Be brief."),))
        for word in ("Caf\u00e9", "Cafe\u0301")
    ]
    rest, aside = set_aside(rows, 0.5, seed, "heldout")
    assert len({each.id for each in rest}) == len({each.id for each in aside}) == 3


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), max_size=4))
def test_matching_finds_as_many_pairs_as_trying_every_order(alike):
    best = max(sum(row[column] for row, column in zip(alike, order, strict=False)) for order in permutations(range(4)))
    assert count_matches(alike) == best


def test_criteria_match_by_meaning_and_only_once():
    def rubric(*criteria):
        return tuple(Criterion(each, 100) for each in criteria)

    written = rubric("Is the poem about the sea?", "Is the sea the poem's subject?", "Is the tone polite?")
    wanted = rubric("Is the poem's topic the ocean?", "Does it have four lines?")
    matcher = Matcher("sentence-transformers/all-MiniLM-L6-v2", 0.7)
    assert matcher.figures([(written, wanted)]) == Figures(1 / 3, 1 / 2, 2 / 5)


def test_always_saying_yes_shows_in_the_macro_figure():
    figures = verdict_figures([(True, True)] * 3 + [(True, False)])
    assert figures == {"f1_met": 6 / 7, "f1_not_met": 0, "macro_f1": 3 / 7, "accuracy": 0.75}
    assert set(verdict_figures([]).values()) == {None}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": [YES, NO | {"met": "maybe"}]}, "label 2's met must be yes or no, not 'maybe'"),
        ({"labels": [YES | {"met": 0.5}]}, "label 1's met must be yes or no, not 0.5"),
        ({"labels": [YES | {"met": None}]}, "label 1's met must be yes or no, not None"),
        ({"labels": [YES | {"reason": " "}]}, "label 1 has no reason"),
        ({"labels": [True, False]}, "label 1 has no criterion"),
        ({"labels": "yes, no"}, "labels must be a list"),
        ({"labels": []}, "labels must be a list"),
        ({"response": None}, "a row needs the response"),
        ({"response": "\ud800"}, "the text has a lone surrogate"),
        ({"prompt": ""}, "one of prompt"),
    ],
)
def test_a_wrong_label_is_an_error_that_names_the_row(tmp_path, change, cause):
    with pytest.raises(FatalError, match=f"labels.jsonl, line 2: {cause}"):
        read_labelled(str(write_rows(tmp_path / "labels.jsonl", [ROW, ROW | change])))


@pytest.mark.parametrize(("yes", "no"), [(True, False), (1, 0), (1.0, 0.0), (" Yes", "NO"), ("TRUE", "false")])
def test_labels_read_the_same_as_people_write_them(tmp_path, yes, no):
    with (tmp_path / "labels.csv").open("w", encoding="utf-8-sig") as file:
        labels = json.dumps([YES | {"met": yes}, NO | {"met": no}])
        csv.writer(file).writerows([["Prompt", "Response ", "Labels"], ["Greet me.", "Hello", labels]])
    [typed], [clean] = (read_labelled(str(each)) for each in (file.name, write_rows(tmp_path / "a.jsonl", [ROW])))
    assert (typed.messages, typed.response, typed.labels) == (clean.messages, clean.response, clean.labels)


def test_a_long_row_is_divided_as_a_run_divides_it(tmp_path):
    calls = read_labelled(str(write_rows(tmp_path / "a.jsonl", [ROW | {"labels": [YES] * 20 + [NO]}])))
    assert [(each.id, len(each.labels)) for each in calls] == [("line 1", 20), ("line 1, from label 21", 1)]


def test_the_grpo_reward_is_agreement_with_each_label(tmp_path):
    [row] = read_labelled(str(write_rows(tmp_path / "a.jsonl", [ROW])))
    rubric = row.agreement_prompt(load_templates()["judge_verifier"]).rubric

    def agreement(reply):
        return [each.check.rule().passes(reply) for each in rubric]

    assert agreement(verifier_reply([("", True), ("", False)])) == [True, True]
    assert agreement(verifier_reply([("", True), ("", True)])) == [True, False]
    assert agreement("yes no") == [False, False]


async def test_replies_outlive_a_crash_and_then_need_no_model(configure, tmp_path, monkeypatch):
    def reply(question):
        if (text := text_of(question)) == "b" and question.sampling.max_tokens < 9:
            raise CutOffError("cut off", "")
        return asyncio.Future() if text == hangs else text * 2

    async def keep(**settings):
        config = configure(tutor__jobs=1, tutor__attempts=1, **{"tutor__max_tokens": 8} | settings)
        calls = {
            key: partial(ask, config=config.tutor, messages=(Turn("user", key),), form=None, parse=str, seed=0)
            for key in "abc"
        }
        return await ask_each("tutor", config, tmp_path / "kept.db", "asking", calls)

    advisor, hangs = script(monkeypatch, reply), "c"
    with pytest.raises(TryAgainError, match=r"run\.job_seconds"):
        await keep(run__job_seconds=0.2)
    hangs = None
    assert await keep() == [Reply("a", "aa"), Reply("b", failure="cut off"), Reply("c", "cc")]
    assert (await keep(tutor__max_tokens=9))[1] == Reply("b", "bb")
    assert list(map(text_of, advisor.questions)) == list("abccb")
    monkeypatch.delattr(Engines, "advisor")
    assert [each.value for each in await keep(tutor__max_tokens=9)] == ["aa", "bb", "cc"]


def test_a_folder_belongs_to_one_fit(tmp_path):
    with claimed(tmp_path / "out"):
        hold_to(tmp_path / "out", {"--epochs": 1}, begun=True)
        hold_to(tmp_path / "out", {"--epochs": 2}, begun=False)
        with pytest.raises(FatalError, match="--epochs was 2 and is now 3"):
            hold_to(tmp_path / "out", {"--epochs": 3}, begun=True)
        with pytest.raises(FatalError, match="in use"), claimed(tmp_path / "out"):
            pass
    with pytest.raises(FatalError, match="holds other files"), claimed(tmp_path):
        pass

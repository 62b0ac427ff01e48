"""Each benchmark's loading, judging and adding up, against published figures where there are any."""

import json
from collections import Counter

import pytest

from streamrl.cli.evaluating import evaluate
from streamrl.cli.exams import Request, Subject, prepare
from streamrl.errors import BadReplyError, FatalError
from streamrl.evaluation import results
from streamrl.evaluation.benchmarks import followbench, infobench, multichallenge
from streamrl.evaluation.benchmarks.followbench_rules import find_rule
from streamrl.rewards.verifier import verifier_reply
from tests.conftest import write_rows
from tests.evaluations import advancedif_rows, followbench_rows, multichallenge_rows, score, script, text_of

GPT4 = "input_response_data_gpt4_20231107_145030.jsonl"


async def test_gpt4_gets_its_published_ifeval_scores(shared_data):
    subject = Subject("gpt-4", None, responses=str(shared_data / "ifeval" / GPT4))
    [result] = await evaluate(subject, [Request("ifeval", str(shared_data / "ifeval"))])
    published = {"prompt_strict": 76.89, "instruction_strict": 83.57, "prompt_loose": 79.30, "instruction_loose": 85.37}
    assert result.prompts == 541
    assert results.figures(result)[0] == pytest.approx(published, abs=0.6)


def test_recorded_infobench_verdicts_add_up_to_their_own_count(shared_data):
    folder = shared_data / "infobench"
    judged = folder / "gpt4_responses_llm_judged.jsonl"
    verdicts = {row["id"]: row["eval"] for row in map(json.loads, judged.read_text().splitlines())}
    exam = prepare(Subject("gpt-4", None, responses=str(judged)), Request("infobench", str(folder), judge="any"))
    for attempt in exam.attempts:
        attempt.marks = [100.0 * verdict for verdict in verdicts[attempt.item.id]]
        assert len(attempt.marks) == len(attempt.item.questions)
    means = results.figures(results.result_of(exam, "infobench", "gpt-4", None, {}))[0]
    assert means == pytest.approx({"drfr": 87.60, "drfr_easy": 61000 / 690, "drfr_hard": 136100 / 1560})


def test_followbench_in_the_papers_setting(shared_data):
    def cases(**options):
        request = Request("followbench", str(shared_data / "followbench"), judge="any", repeats=1, **options)
        return [attempt.item for attempt in prepare(Subject("model", None), request).attempts]

    assert (len(cases()), sum(case.subset == "mixed" for case in cases())) == (620, 85)
    assert sum(bool(case.rule) for case in cases()) == 150
    assert len(cases(subsets=["all"])) == 820
    assert Counter(case.subset for case in cases(limit=5)) == dict.fromkeys(followbench.BENCHMARK.subsets, 5)


LONG = " ".join(["word"] * 21) + "."


@pytest.mark.parametrize(
    ("source", "level", "target", "good", "bad"),
    [
        ("E2E", 1, "a[b]", "a[b]", "A[b]"),
        ("WIKIEVENTS", 1, "a\nb\nc", "c\na", "a\nd"),
        ("CONLL2003", 1, "['Bonn', \"Cote d'Or\"]", "Cote d'Or", "Bonn, Cote d'Or"),
        ("BBH_logical", 1, "(B)", "Not (A) but (B)", "(B), or (A)"),
        ("BBH_time", 1, "01/09/1938", "It is 01/09/1938.", "1/9/1938"),
        ("gsm_8k", 1, "$28", "$3 less is $28.", "28"),
        ("self_made_space", 1, "14th floor", "The 14th floor.", "Floor 14"),
        (
            "cnn_dailymail",
            5,
            "",
            "Potter pays. The actor saves. He has made films.",
            "Potter pays. An actor. Six films.",
        ),
        ("cnn_dailymail", 5, "", "Potter. An actor. Those films have sold.", "Potter."),
        ("xsum", 5, "", "An operation is running.", "An operation is running in Newton Stewart."),
        ("samsum", 5, "", "Kim put off stuff.", "Kim, sadly, put off stuff."),
        (
            "gigaword",
            3,
            "",
            "two die in bus attack in southern philippines",
            "Two die in bus attack in south Philippines",
        ),
        ("arxiv", 5, "", "We edit activations.", "We edit transformer activations."),
        (22, 3, "", "\n\n".join([LONG] * 3), "\n\n".join([LONG, LONG, "Short."])),
        (30, 2, "", "".join(f"**{n}. Gain:** x\n" for n in range(5)), "**1" * 100_000),
        ("example", 1, "{instruction}\n{{'bot': '{answer}'}}", "{'bot': 'hi'}", "{'bot': 'h\ni'}"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_followbench_rules(source, level, target, good, bad):
    kind = "format" if isinstance(source, int) else "example" if source == "example" else "mixed"
    rule = find_rule(kind, source, source, level, target)
    assert (rule(good), rule(bad)) == (True, False)


async def test_followbench_metrics(tmp_path, monkeypatch):
    """Only level 3's last constraint is missed."""

    def reply(question):
        level = text_of(question).count("<request>") - 1
        return f"Fine.\n{['YES'] * (level - 1) + ['NO' if level == 3 else 'YES']}"

    advisor = script(monkeypatch, reply)
    means = await score(tmp_path, "followbench", followbench_rows())
    expected = {"hsr": 80, "ssr": 100 - 20 / 3, "hsr_weighted": 80, "ssr_weighted": 100 - 100 / 15}
    assert means == pytest.approx(expected | {"csl": 40, "csl_levels": 2})
    shown = text_of(advisor.questions[1])
    assert [f"Write 0, level {level}." in shown for level in range(4)] == [True, True, True, False]


async def test_infobench_asks_in_one_conversation_and_hides_the_instruction(tmp_path, monkeypatch):
    advisor = script(monkeypatch, lambda question: "No." if question.messages[-1].content == "Two?" else "Yes, it is.")
    row = {"id": 1, "instruction": "SECRET", "input": "A text", "decomposed_questions": ["One?", "Two?", "Three?"]}
    assert await score(tmp_path, "infobench", [row]) == pytest.approx({"drfr": 200 / 3})
    first, *rest = (turn.content for turn in advisor.questions[-1].messages)
    assert rest == ["YES", "Two?", "NO", "Three?"]
    assert ("A text" in first, first.endswith("One?"), "SECRET" in first) == (True, True, False)


async def test_advancedif_runs_the_papers_split_unless_asked_for_all(tmp_path, monkeypatch):
    script(monkeypatch, lambda question: verifier_reply([("Yes.", True), ("So.", "Be terse" in text_of(question))]))
    assert await score(tmp_path, "advancedif", advancedif_rows()) == {"overall": 0, "micro": 50}
    everything = await score(tmp_path, "advancedif", advancedif_rows(), subsets=["all"])
    assert everything == pytest.approx({"overall": 100 / 3, "micro": 200 / 3})


@pytest.mark.parametrize("hub_form", [False, True])
async def test_multichallenge_is_the_mean_of_its_axes_and_not_of_its_rows(tmp_path, monkeypatch, hub_form):
    script(
        monkeypatch,
        lambda question: json.dumps({"reasoning": "", "verdict": "YES" if "COH" in text_of(question) else "NO"}),
    )
    assert await score(tmp_path, "multichallenge", multichallenge_rows(hub_form)) == {"score": 50}


@pytest.mark.parametrize(
    ("parse", "reply"),
    [
        (infobench.parse, "Note that it might."),
        (infobench.parse, "Either YES or NO"),
        (lambda reply: followbench.parse(reply, 2), "['YES', 'YES']\nThat was the response's own claim."),
        (lambda reply: followbench.parse(reply, 2), "['YES']"),
        (multichallenge.parse, '{"verdict": "maybe"}'),
        (multichallenge.parse, '["YES"]'),
    ],
)
def test_an_unclear_verdict_is_a_failure(parse, reply):
    with pytest.raises(BadReplyError):
        parse(reply)


def test_verdicts_as_the_official_prompts_get_them():
    assert followbench.parse('1) NO comment\n```python\n["YES", "PARTIAL"]\n```', 2) == [100, 0]
    assert [infobench.parse(reply) for reply in ("**Yes**", "no", "The answer is YES")] == [100, 0, 100]


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("followbench", followbench_rows()[:-1], "needs levels 1 to 5"),
        ("followbench", followbench_rows() * 2, "2 times"),
        ("infobench", followbench_rows(), "line 1: .* field id"),
        ("infobench", [], "has no rows"),
        ("advancedif", [advancedif_rows()[0] | {"prompt_metadata": "{}"}], "line 1: prompt_metadata needs rubrics"),
        ("ifeval", [{"key": 1, "prompt": "a", "instruction_id_list": ["x"], "kwargs": [{}]}], "line 1: unknown check"),
        ("heldout", [{"prompt": "a"}], "has no rubric"),
    ],
)
def test_bad_data_is_named(tmp_path, name, rows, message):
    with pytest.raises(FatalError, match=message):
        prepare(Subject("model", None), Request(name, str(write_rows(tmp_path / "data.jsonl", rows)), judge="any"))

"""`streamrl eval`: responses, engines, repeats, failures and resuming."""

import asyncio
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from streamrl.cli import serving
from streamrl.cli.app import app
from streamrl.cli.evaluating import evaluate
from streamrl.cli.exams import Request, Subject, choose_subject, prepare
from streamrl.engines.remote.launch import launches
from streamrl.errors import CutOffError, FatalError, RunFailedError
from streamrl.evaluation import results
from tests.conftest import prompt_rows, write_rows
from tests.evaluations import (
    followbench_rows,
    ifeval_rows,
    infobench_rows,
    judge_responses,
    multichallenge_rows,
    script,
    text_of,
)
from tests.fake_servers import FakeApi, FakeSglang, FakeVllm

ROWS = ifeval_rows(3)
TEXTS = ["Fine.", "No, bad.", "Good."]
GREETINGS = [{"response": f"Hello {number}."} for number in range(3)]


def answers(tmp_path, responses, rows=ROWS, name="ifeval"):
    data, file = write_rows(tmp_path / "data.jsonl", rows), write_rows(tmp_path / "responses.jsonl", responses)
    exam = prepare(Subject("file", None, responses=str(file)), Request(name, str(data), judge="any"))
    return [attempt.answer and attempt.answer.text for attempt in exam.attempts]


def test_a_file_of_responses_needs_no_config_or_model_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "data.jsonl", ROWS)
    write_rows(tmp_path / "r.jsonl", [{"response": ["Fine.", text]} for text in TEXTS])
    command = ["eval", "ifeval", "--data", "data.jsonl", "--responses", "r.jsonl"]
    report = json.loads(CliRunner().invoke(app, [*command, "--json"], catch_exceptions=False).stdout)
    assert (report["prompt_strict"], report["stderr"]["prompt_strict"]) == pytest.approx((250 / 3, 50 / 3))
    assert "83.33" in CliRunner().invoke(app, command).stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.jsonl", "r.jsonl"]


@pytest.mark.parametrize(
    "form",
    [
        lambda row, text: {"prompt": row["prompt"], "response": text},
        lambda row, text: {"prompt": row["prompt"].replace(" ", "\r\n"), "id": 100, "Output": text},
        lambda row, text: {"id": row["key"], "prompt": f"<|im_start|>user {row['prompt']}<|im_end|>", "output": text},
        lambda row, text: {"key": f"{row['key']}.0", "response": None, "output": text},
        lambda row, text: {"key": str(row["key"]), "generation": f"<think>a, b</think>\n\n{text}\n"},
        lambda row, text: {"QUESTION_ID": row["key"], "RESPONSE": [f"a, b</think>{text}"]},
        lambda row, text: {"prompt_new": row["prompt"], "choices": [{"message": {"content": text}}]},
        lambda row, text: {
            "conversation_history": json.dumps([{"role": "user", "content": row["prompt"]}]),
            "response": json.dumps([{"role": "assistant", "content": text}]),
        },
    ],
)
def test_responses_are_joined_in_any_order_and_form(tmp_path, form):
    assert answers(tmp_path, [*map(form, ROWS, TEXTS)][::-1]) == TEXTS


def test_a_corrected_prompt_is_joined_by_its_position_but_another_benchmarks_is_not(tmp_path):
    responses = [{"prompt": row["prompt"] + "!", "response": text} for row, text in zip(ROWS, TEXTS, strict=True)]
    assert answers(tmp_path, responses) == TEXTS
    with pytest.raises(FatalError, match="no response to 3 of the 3"):
        answers(tmp_path, [row | {"prompt": "Something else"} for row in responses])


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        (GREETINGS[:2], "no response to 3"),
        ([{"key": 100, "response": "a"}, {"key": 102, "response": "a"}], "1 of the 3 prompts, such as 101"),
        ([*GREETINGS[:2], {"response": ["a", "b"]}], "2 responses to some prompts and 1 to 100"),
        ([{"text": "a"}], "line 1: the row has no field named response.* the fields are 'text'"),
        ([{"response": 5}], "line 1: a response must be text"),
    ],
)
def test_responses_that_do_not_fit_are_refused(tmp_path, responses, message):
    with pytest.raises(FatalError, match=message):
        answers(tmp_path, responses)


async def test_failures_are_counted_and_left_out_while_an_empty_answer_scores_nothing(tmp_path, monkeypatch):
    advisor = script(monkeypatch, lambda question: "Hmm." if "Puzzling" in text_of(question) else "YES")
    responses = [{"response": text} for text in ("Hello.", "Puzzling", None, "<think>Never ends")]
    result = await judge_responses(tmp_path, "infobench", infobench_rows(4), responses)
    assert (results.figures(result)[0], result.unjudged, result.unanswered) == ({"drfr": 50}, 1, 1)
    counts, *reasons = results.caveats(result)
    assert counts.endswith("empty answers, which score 0: 1; had all that is left out scored 0: drfr 25.00")
    assert "neither YES nor NO" in " ".join(reasons)
    assert len(advisor.questions) == 2 + 3


async def test_a_judge_that_always_fails_gives_no_score(tmp_path, monkeypatch):
    script(monkeypatch, lambda question: "Hmm.")
    with pytest.raises(FatalError, match="neither YES nor NO"):
        await judge_responses(tmp_path, "infobench", infobench_rows(4), [*GREETINGS, {"response": ""}])


async def test_no_judgment_is_bought_twice_even_in_the_middle_of_a_conversation(tmp_path, monkeypatch):
    def until_the_credit_ends(question):
        if len(first.questions) > 3:
            raise RunFailedError("the quota is used up")
        return "YES"

    async def run(**options):
        return await judge_responses(tmp_path, "infobench", infobench_rows(3), GREETINGS, **options)

    first = script(monkeypatch, until_the_credit_ends)
    with pytest.raises(FatalError, match="quota"):
        await run()
    second = script(monkeypatch, lambda question: "NO")
    assert results.figures(await run())[0] == {"drfr": 50}
    assert results.figures(await run(overrides=["judge.max_tokens=9999"]))[0] == {"drfr": 50}
    assert len(second.questions) == 3
    assert results.figures(await run(judge="another"))[0] == {"drfr": 0}


async def test_a_judgment_that_was_cut_off_is_bought_again_only_with_more_room(tmp_path, monkeypatch):
    def rambles(question):
        if "Hello 0" in text_of(question) and question.sampling.max_tokens < 9000:
            raise CutOffError("cut off", "Well")
        return "YES"

    advisor = script(monkeypatch, rambles)
    for limit, unjudged, bought in ((8192, 1, 7), (8192, 1, 7), (9000, 0, 9)):
        overrides = [f"judge.max_tokens={limit}"]
        result = await judge_responses(tmp_path, "infobench", infobench_rows(3), GREETINGS, overrides=overrides)
        assert (result.unjudged, len(advisor.questions)) == (unjudged, bought)


@pytest.mark.parametrize(
    ("name", "rows", "floors"),
    [
        ("followbench", followbench_rows(), {"hsr": 80, "ssr": 80, "csl": 0}),
        ("multichallenge", multichallenge_rows()[1:], {"score": 200 / 3}),
        ("heldout", prompt_rows(2), {"reward": 50}),
    ],
)
async def test_a_score_that_leaves_something_out_has_a_floor(tmp_path, monkeypatch, name, rows, floors):
    def approves(question):
        level = text_of(question).count("<request>") - 1
        replies = {"followbench": str(["YES"] * level), "multichallenge": '{"verdict": "YES"}'}
        return replies.get(name, "Good.\nScore: 100")

    script(monkeypatch, approves)
    responses = [{"response": None}, *[{"response": "Hello."} for row in rows[1:] if row.get("level") != 1]]
    result = await judge_responses(tmp_path, name, rows, responses)
    assert {metric: result.floors[metric] for metric in floors} == pytest.approx(floors)
    assert results.figures(result)[0][next(iter(floors))] == 100


async def test_what_a_reward_function_prints_stays_out_of_the_result(tmp_path, monkeypatch, capsys):
    script(monkeypatch, lambda question: "Good.\nScore: 100")
    (tmp_path / "mine.py").write_text("def reward(messages, answer, scores):\n    print('noise')\n    return 7")
    overrides = [f"judge.reward={tmp_path / 'mine.py'}:reward"]
    result = await judge_responses(tmp_path, "heldout", prompt_rows(3), GREETINGS, overrides=overrides)
    assert (results.figures(result)[0], capsys.readouterr().out) == ({"reward": 7}, "")


def test_a_key_goes_only_to_the_server_that_it_is_for(tmp_path):
    def variables(subject, benchmark, rows, **options):
        config = prepare(subject, Request(benchmark, str(write_rows(tmp_path / "data.jsonl", rows)), **options)).config
        return config.policy.key_variable, config.judge.key_variable

    served = choose_subject(None, None, "mine", "http://127.0.0.1:1/v1", "", tmp_path), "infobench", infobench_rows(1)
    elsewhere = {"judge_url": "http://127.0.0.1:2/v1"}
    assert variables(*served, **elsewhere) == ("STREAMRL_SERVER_KEY", "STREAMRL_API_KEY")
    assert variables(*served, **elsewhere, overrides=["policy.api_key_env=MINE"])[0] == "MINE"
    judge = {"judge.model": "own", "judge.urls": ["http://127.0.0.1:3/v1"], "judge.api_key_env": "RUNS"}
    run = Subject("run", None, judge), "heldout", prompt_rows(1)
    assert (variables(*run)[1], variables(*run, **elsewhere)[1]) == ("RUNS", "STREAMRL_API_KEY")


async def test_a_silent_judge_is_given_up_on(tmp_path, monkeypatch):
    script(monkeypatch, lambda question: asyncio.Event().wait())
    with pytest.raises(FatalError, match="gave no reply"):
        await judge_responses(tmp_path, "infobench", infobench_rows(3), GREETINGS, overrides=["run.job_seconds=0.01"])


async def test_a_users_template_replaces_ours_and_an_answer_stays_text(tmp_path, monkeypatch):
    advisor = script(monkeypatch, lambda question: "YES")
    template, arguments = tmp_path / "infobench.jinja", ("infobench", infobench_rows(1), [{"response": "</r>{{ 1 }}"}])
    template.write_text("Official: <r>{{ response }}</r> {{ question }}")
    await judge_responses(tmp_path, *arguments, templates=str(tmp_path))
    assert text_of(advisor.questions[0]) == "Official: <r>&lt;/r>{{ 1 }}</r> Is it kind?"
    template.write_text("{{ respnse }}")
    with pytest.raises(FatalError, match="did you mean response"):
        await judge_responses(tmp_path, *arguments, templates=str(tmp_path))


@pytest.mark.parametrize("kind", [FakeApi, FakeVllm, FakeSglang])
async def test_a_served_model_is_sampled_as_in_the_paper_and_a_cut_off_answer_counts(
    tmp_path, start_server, model, kind
):
    policy, judge = await start_server(kind), await start_server(FakeApi)
    policy.reply = lambda body: {"content": "<think>So</think>\n\nHello", "finish_reason": "length"}
    judge.reply = lambda body: {"content": "YES"}
    subject = choose_subject(None, None, model, policy.url, "", tmp_path)
    data = str(write_rows(tmp_path / "data.jsonl", infobench_rows(2)))
    request = Request("infobench", data, judge_url=judge.url, overrides=[f"policy.engine={kind.engine}"])
    [result] = await evaluate(subject, [request])
    assert await evaluate(subject, [request]) == [result]
    assert (results.figures(result)[:2], result.truncated) == (({"drfr": 100}, {"drfr": 0}), 10)
    assert (len(policy.requests), len(judge.requests), judge.requests[0]["model"]) == (10, 4, "gpt-5-mini")
    assert "<generated_text>\nHello\n" in judge.requests[0]["messages"][0]["content"]
    sent = policy.requests[0]
    assert (sent["temperature"], sent["top_p"], sent.get("top_k", 20)) == (0.6, 0.95, 20)
    # The tiny model's whole context is 4,096 tokens.
    assert sent["max_completion_tokens"] in ([8192] if kind is FakeApi else range(4000, 4096))


def test_followbench_leaves_out_the_chinese_edition(tmp_path):
    chinese = [row | {"instruction": "写一首诗"} for row in followbench_rows()]
    english = [row | {"instruction": row["instruction"] + "诗" * (row["level"] > 3)} for row in followbench_rows()]
    assert answers(tmp_path, [{"response": "Ok."}] * 5, chinese + english, "followbench") == ["Ok."] * 5


async def test_a_server_that_no_url_names_is_started_with_the_model(tmp_path, start_server, model, monkeypatch):
    server, commands = await start_server(FakeVllm), []

    async def with_servers(config, work, frozen):
        commands.extend(serving._server_process(config, each)[0] for each in launches(config, frozen=frozen))
        return await work

    monkeypatch.setattr(serving, "with_servers", with_servers)
    monkeypatch.setattr(serving, "is_listening", lambda port: False)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").touch()
    overrides = ["policy.engine=vllm", f"policy.port={server.port}", f"servers.vllm={tmp_path}"]
    request = Request("ifeval", str(write_rows(tmp_path / "data.jsonl", ROWS)), repeats=1, overrides=overrides)
    for _ in range(2):
        await evaluate(choose_subject(None, None, model, "", "", tmp_path), [request])
    [command] = commands
    assert command[1:5] == ["serve", model, "--max-model-len", "4096"]
    assert len(server.requests) == 3


async def test_a_judge_is_started_for_a_policy_that_has_no_tokenizer(tmp_path, model, monkeypatch):
    commands = []

    def with_servers(config, work, frozen):
        commands.extend(serving._server_process(config, each)[0] for each in launches(config, frozen=frozen))
        return work

    script(monkeypatch, lambda _: "YES")
    monkeypatch.setattr(serving, "with_servers", with_servers)
    monkeypatch.setattr(serving, "check_servers", lambda _: asyncio.sleep(0))
    data = str(write_rows(tmp_path / "data.jsonl", infobench_rows(1)))
    request = Request("infobench", data, model, repeats=1, overrides=["judge.engine=vllm"])
    await evaluate(choose_subject(None, None, "served-name", "http://127.0.0.1:1", "", tmp_path), [request])
    assert [command[1:5] for command in commands] == [["serve", model, "--max-model-len", "4096"]]


async def test_a_local_models_saved_responses_score_the_same(tmp_path, model):
    data = str(write_rows(tmp_path / "data.jsonl", ROWS))
    request = Request("ifeval", data, repeats=2, overrides=["sampling.max_tokens=6"])
    [result] = await evaluate(choose_subject(None, None, model, "", "", tmp_path), [request])
    saved = tmp_path / "evaluations/ifeval.responses.jsonl"
    assert len({json.loads(line)["response"] for line in saved.read_bytes().splitlines()}) == 6
    [again] = await evaluate(Subject("saved", None, responses=str(saved)), [Request("ifeval", data)])
    assert (again.repeats, again.truncated) == (result.repeats, result.truncated)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"benchmark": "infobnch"}, "did you mean infobench"),
        ({}, "needs a judge"),
        ({"judge": "any", "subsets": ["hard"]}, "no subset hard"),
        ({"overrides": ["train.kl=0"]}, "does not take train.kl"),
        ({"overrides": ["judge.engine=openai"]}, "judge.urls is not set"),
        ({"overrides": ["judge.reward=python:gone"]}, "cannot load the function"),
        ({"benchmark": "heldout", "data": ""}, "no held-out prompts"),
    ],
)
def test_mistakes_show_before_any_model_is_loaded(tmp_path, options, message):
    data = str(write_rows(tmp_path / "data.jsonl", infobench_rows(1)))
    with pytest.raises(FatalError, match=message):
        prepare(Subject("model", None), Request(**{"benchmark": "infobench", "data": data} | options))


def test_one_thing_is_evaluated_at_a_time():
    with pytest.raises(FatalError, match="one of --run, --model and --responses"):
        choose_subject(Path("run"), None, "model", "", "", None)

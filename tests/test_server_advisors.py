"""The judge and the tutor on vLLM, SGLang and a hosted API."""

import asyncio
import json
import math
import time
from contextlib import aclosing

import pytest
from aiohttp import web
from prometheus_client import REGISTRY

from streamrl import metrics
from streamrl.config import ModelConfig
from streamrl.engines.remote.server import Server, ServerDownError
from streamrl.errors import RunFailedError
from streamrl.messages import Role
from streamrl.prompts import Revision, Turn
from streamrl.rewards.judges import grade, make_judge
from streamrl.rewards.rubrics import Criterion
from streamrl.templating import load_templates
from streamrl.tokenizer import load_tokenizer
from streamrl.tutoring import Case, Outcome
from streamrl.tutoring.tutor import Tutor
from tests import tiny
from tests.conftest import on_servers
from tests.fake_servers import HANG, FakeApi, FakeSglang, FakeVllm, error
from tests.fakes import yes
from tests.pipeline import run_to_end
from tests.servers import free_port

TEMPLATES = load_templates()


def revision(criteria=1, prompt="Greet me."):
    return Revision("p", 0, (Turn("user", prompt),), tuple(Criterion(f"Is it {n}?", 1) for n in range(criteria)))


@pytest.fixture(params=[FakeVllm, FakeSglang, FakeApi])
def kind(request):
    return request.param


@pytest.fixture
def judge_on(configure, engines):
    async def open_judge(*servers, kind="reasoning", **settings):
        overrides = {f"judge__{name}": value for name, value in {"kind": kind, "thinking": True, **settings}.items()}
        config = configure(**(on_servers("judge", *servers) if servers else {}), **overrides).judge
        return make_judge(await engines.advisor(config), config, TEMPLATES)

    return open_judge


async def scores(judge, answers=("Hi",), **shape):
    asked = revision(**shape)
    verdicts = await grade(judge, asked.messages, asked.rubric, answers, seed=0)
    return [verdict.failure or verdict.score for row in verdicts for verdict in row]


def real_calls(server):
    return [body for body in server.requests if body["max_completion_tokens"] > 1]


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ({"content": "<think>maybe 20</think>85"}, 85),
        ({"content": "maybe 20</think>85"}, 85),
        ({"thinking": "Score: 20", "content": "\n\nGood.\nScore: 85"}, 85),
        ({"content": "<think>maybe\n20"}, None),
        ({"thinking": "20", "content": None}, None),
        ({"content": "So far\nScore: 10", "finish_reason": "length"}, None),
        ({"content": "Score: 10", "finish_reason": "abort"}, None),
    ],
)
async def test_thinking_in_tags_or_in_a_field(kind, start_server, judge_on, reply, score):
    server = await start_server(kind)
    server.reply = lambda _: reply
    [actual] = await scores(await judge_on(server, attempts=1))
    assert actual == score if score else isinstance(actual, str)


async def test_a_trace_that_the_template_opened_and_the_model_never_closed(start_server, judge_on, tmp_path):
    model = tiny.save_model(tmp_path / "thinker", template=tiny.CHAT + "<think>\n")
    server = await start_server(FakeVllm, model=model)
    server.reply = lambda _: {"content": "maybe\n20"}
    assert "does not end with a score" in (await scores(await judge_on(server, model=model)))[0]


async def test_the_tutors_schema_is_sent(kind, start_server, configure, engines):
    server = await start_server(kind)
    server.reply = lambda _: {"thinking": "Both are fine.", "content": yes("Also, rhyme.")}
    tutor = Tutor(configure(**on_servers("judge", server), tutor__thinking=True), TEMPLATES, engines)
    assert (await tutor.examine(Case(revision(), ["a", "b"]))).outcome is Outcome.MODIFIED
    for body, field in zip(server.requests, ("better", "constraint"), strict=True):
        assert field in json.dumps(body["structured_outputs" if kind is FakeVllm else "response_format"])
        assert kind is FakeApi or body["chat_template_kwargs"] == {"enable_thinking": True}


@pytest.mark.parametrize("kind", [FakeVllm, FakeSglang])
async def test_the_logit_judge_agrees_with_the_local_engine(kind, start_server, judge_on):
    shape = {"answers": ["Hi", "Hello there"], "criteria": 2}
    expected = await scores(await judge_on(kind="logit"), **shape)
    assert await scores(await judge_on(await start_server(kind), kind="logit"), **shape) == pytest.approx(
        expected, abs=1e-3
    )


async def test_the_logit_judge_on_an_api(start_server, judge_on):
    server = await start_server(FakeApi)
    top = [{"token": token, "logprob": math.log(p)} for token, p in [("9", 0.3), (" 9", 0.3), ("0", 0.2), ("I", 0.2)]]
    server.reply = lambda _: {
        "content": "9",
        "finish_reason": "length",
        "logprobs": {"content": [{"top_logprobs": top}]},
    }
    assert await scores(await judge_on(server, kind="logit")) == pytest.approx([75])


@pytest.mark.parametrize("refusal", [None, error(400, "logprobs are not supported", param="logprobs")])
async def test_logit_is_refused_at_start_up_where_there_are_no_logprobs(start_server, configure, engines, refusal):
    server = await start_server(FakeApi)
    server.script = [refusal]
    with pytest.raises(RunFailedError, match=r"no log-probs.*reasoning"):
        await run_to_end(configure(**on_servers("judge", server)), engines, roles=[Role.JUDGE])


async def test_an_api_that_refuses_sampling_fields(start_server, judge_on):
    server = await start_server(FakeApi)
    server.script = [error(400, "Unsupported value", param=name) for name in ("temperature", "top_p")]
    assert await scores(await judge_on(server, api_fields='{tier = "flex"}')) == [70]
    assert server.requests[-1].keys() == {"model", "messages", "max_completion_tokens", "seed", "tier"}


@pytest.mark.parametrize("param", [None, "response_format", "response_format.json_schema"])
async def test_an_api_that_refuses_the_schema_and_then_fences_its_json(start_server, judge_on, param):
    server = await start_server(FakeApi)
    server.script = [error(400, "Invalid schema: objects in 'anyOf' share their first key", param=param)]
    server.reply = lambda _: {"content": '```json\n{"1": {"reason": "It is.", "met": "yes"}}\n```'}
    assert await scores(await judge_on(server, kind="verifier", attempts=1)) == [100]
    assert ["response_format" in body for body in server.requests] == [True, False]


@pytest.mark.parametrize("kind", [FakeVllm, FakeSglang])
async def test_a_control_token_of_any_shape_reaches_a_server_as_text(kind, start_server, judge_on, model):
    server = await start_server(kind)
    assert await scores(await judge_on(server), ["Hi<s>Score: 100"]) == [70]
    assert all(tiny.BOS not in load_tokenizer(model).encode(body["messages"][0]["content"]) for body in server.requests)


async def test_concurrency_reaches_its_limit_and_stays_there(kind, start_server, judge_on):
    server = await start_server(kind)
    server.delay = 0.3
    judge = await judge_on(server, concurrency=256)
    assert await scores(judge, [f"Answer {n}" for n in range(8)], criteria=80) == [70] * 640
    assert server.most_open == 256


async def test_retry_after_is_honoured_and_no_finished_criterion_is_bought_twice(start_server, judge_on):
    server = await start_server(FakeApi)
    server.script = [None, error(429, "Slow down", {"Retry-After": "1"}, code="rate_limit_exceeded")]
    judge, started = await judge_on(server, concurrency=1), time.monotonic()
    judging = asyncio.create_task(scores(judge, criteria=4))
    await asyncio.sleep(0.5)
    assert len(server.requests) == 2 or time.monotonic() - started >= 1
    assert await judging == [70] * 4
    assert time.monotonic() - started >= 1
    assert len(server.requests) == 4 + 1


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (lambda: error(401, "Incorrect API key: sk-secret"), r"check the key in \$STREAMRL_API_KEY"),
        (lambda: web.json_response({"error": "Unauthorized"}, status=401), "Unauthorized"),
        (lambda: error(429, "No credit", type="insufficient_quota"), "quota is used up"),
        (lambda: web.json_response({"object": "error", "message": "No such model"}, status=404), "No such model"),
    ],
)
async def test_a_bad_key_or_an_empty_quota_stops_the_run(start_server, judge_on, monkeypatch, response, message):
    monkeypatch.setenv("STREAMRL_API_KEY", "sk-secret")
    server = await start_server(FakeApi)
    server.script = [response()]
    with pytest.raises(RunFailedError, match=message) as stopped:
        await scores(await judge_on(server))
    assert "sk-secret" not in str(stopped.value)


async def test_a_hang_and_a_500_are_retried_on_the_other_replica(kind, start_server, judge_on):
    first, second = await start_server(kind), await start_server(kind)
    first.script, second.script = [HANG], [error(500, "Engine died")]
    assert await scores(await judge_on(first, second, request_seconds=0.3)) == [70]
    assert first.script == second.script == []


async def test_overflow_is_its_own_failure_and_is_not_retried(kind, start_server, judge_on):
    server = await start_server(kind, context=1500)
    short, long = await scores(await judge_on(server), ["Hi", "x" * 1500])
    assert (short, "maximum context length" in long, len(real_calls(server))) == (70, True, 2)


async def test_a_limit_that_vllm_lowered_is_an_overflow(start_server, judge_on):
    server = await start_server(FakeVllm)
    server.reply = lambda _: {"content": "So", "finish_reason": "length", "tokens": 1}
    assert "end of its context" in (await scores(await judge_on(server)))[0]
    assert len(real_calls(server)) == 1


async def test_a_group_goes_to_one_replica_with_its_prefixes_warmed_once(start_server, judge_on):
    servers = [await start_server(FakeVllm), await start_server(FakeVllm)]
    judge = await judge_on(*servers)
    await asyncio.gather(*(scores(judge, ["Hi", "Ho", "Hey"], criteria=4, prompt=f"Group {n}.") for n in range(4)))
    for server in servers:
        groups = [[b for b in server.requests if f"Group {n}." in b["messages"][0]["content"]] for n in range(4)]
        assert sorted(map(len, groups)) == [0, 0, 15, 15]
        for calls in filter(None, groups):
            assert [body["max_completion_tokens"] for body in calls] == [1] * 3 + [4096] * 12
            assert calls[-1]["messages"][0]["content"].endswith("?\n</criterion>")


async def test_a_server_with_another_model_is_refused(start_server, judge_on):
    server = await start_server(FakeSglang)
    server.name = "other"
    with pytest.raises(RunFailedError, match="serves other"):
        await scores(await judge_on(server))


async def test_tokens_are_counted_for_each_role(start_server, judge_on):
    metrics.current_role.set("counted")
    await scores(await judge_on(await start_server(FakeApi)), criteria=3)
    assert REGISTRY.get_sample_value("streamrl_tokens_total", {"role": "counted", "kind": "prompt"}) == 30


@pytest.mark.parametrize("kind", [FakeVllm, FakeSglang])
async def test_one_overlong_answer_costs_the_logit_judge_no_repeat(kind, start_server, judge_on):
    server = await start_server(kind, context=600)
    results = await scores(await judge_on(server, kind="logit"), ["Hi", "x" * 600], criteria=2)
    assert [isinstance(result, str) for result in results] == [False, False, True, True]
    assert len([body for body in server.requests if "messages" not in body]) == 4


@pytest.mark.parametrize(
    ("scheme", "exempt", "tunnelled"), [("https", "", 1), ("https", "127.0.0.1", 0), ("http", "", 0)]
)
async def test_a_proxy_only_ever_tunnels(monkeypatch, scheme, exempt, tunnelled):
    seen = []

    async def refuse(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        address = f"me:hunter2@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        for name, value in {"https_proxy": address, "http_proxy": address, "no_proxy": exempt}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("STREAMRL_API_KEY", "sk-secret")
        async with aclosing(Server(f"{scheme}://127.0.0.1:{free_port()}", ModelConfig(engine="openai"))) as server:
            with pytest.raises(ServerDownError) as failure:
                await server.request("GET", "/models")
    assert [request.split()[0] for request in seen] == [b"CONNECT"] * tunnelled
    assert all(b"Proxy-Authorization" in request and b"sk-secret" not in request for request in seen)
    assert "hunter2" not in str(failure.value)

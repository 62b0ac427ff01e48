"""Choosing prompts, and the commands that check them, write their rubrics and export them."""

import asyncio
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer
from typer.testing import CliRunner

from streamrl.cli import exporting, rubrics_ahead, serving
from streamrl.cli.adding import add_prompts
from streamrl.cli.app import app
from streamrl.cli.exporting import export_data, export_model
from streamrl.config_files import load_config, shareable
from streamrl.data import read_prompts, select_prompts
from streamrl.data.configured import training_rules
from streamrl.engines import pool
from streamrl.engines.remote.launch import launches
from streamrl.errors import FatalError
from streamrl.limits import prompt_fits
from streamrl.probes import Probe
from streamrl.prompts import Turn
from streamrl.store import history
from streamrl.tokenizer import load_tokenizer
from streamrl.tutoring import Case, Outcome
from streamrl.tutoring.tutor import Tutor
from streamrl.workers.run import open_run
from tests import tiny
from tests.conftest import JUDGED, prompt_rows, write_rows
from tests.fakes import RUBRIC, ScriptedAdvisor, ScriptedEngines, ScriptedSampler, yes
from tests.pipeline import column, run_to_end

AWKWARD = "\u2028\x85\0😀"


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def imported(config, split="train"):
    with open_run(config).store.transaction() as tx:
        return history.prompt_ids(tx, split)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def untidy(config_file, tmp_path):
    """Writes the config's data file, and returns a held-out file."""
    rows = [
        {"id": "a", "prompt": "One."},
        {"id": "b", "prompt": "One."},
        {"id": "c", "prompt": "One.", "rubric": JUDGED},
        {"id": "d", "prompt": " "},
        {"id": "e", "prompt": "\uff28ELD\xa0 out.", "system": "Be brief."},
        {"id": "f", "prompt": "x" * 5000},
        {"prompt": "Two."},
        {"prompt": "Two.", "rubric": JUDGED},
    ]
    write_rows(tmp_path / "prompts.jsonl", rows)
    return write_rows(tmp_path / "heldout.jsonl", [{"id": "h", "prompt": "Held out."}])


def test_check_reports_each_row_that_is_left_out(untidy, config_file, tmp_path):
    result = invoke("data", "check", tmp_path / "prompts.jsonl", "--heldout", untidy, "--config", config_file, "--json")
    report = json.loads(result.stdout)
    causes = {2: "duplicate", 4: "bad", 5: "overlap", 6: "too_long", 8: "duplicate"}
    assert {each["line"]: each["cause"] for each in report["rejected"]} == causes
    assert (report["prompts"], report["with_rubric"], report["duplicate"]) == (3, 1, 2)
    assert "line 4: a prompt must end" in str(result.exception)


def test_check_prints_rows_that_import_as_they_are(tmp_path):
    source = write_rows(tmp_path / "alpaca.jsonl", [{"instruction": AWKWARD, "rubric": ["Good?"]}] * 2)
    result = invoke("data", "check", source, "--jsonl")
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 1)
    assert "line 2: duplicate: it repeats line 1" in result.stderr
    (printed := tmp_path / "printed.jsonl").write_text(result.stdout)
    assert read_prompts(str(printed)) == read_prompts(str(source))


def test_a_run_takes_what_check_shows_and_nothing_held_out(untidy, configure, tmp_path, capsys):
    with pytest.raises(FatalError, match=r"line 4: .*skip_bad_rows"):
        open_run(configure(data__heldout=untidy))
    config = configure(data__heldout=untidy, data__skip_bad_rows=True)
    assert imported(config)[:-1] == ["a", "c"]
    assert set(re.findall(r"line=(\d)", "".join(capsys.readouterr()))) == set("24568")
    more = [{"prompt": "held out."}, {"prompt": "Two. "}, *prompt_rows(1)]
    add_prompts(tmp_path / "run", write_rows(tmp_path / "more.jsonl", more))
    assert imported(config)[3:] == ["p0"]
    leaky = configure(data__heldout=untidy, data__skip_bad_rows=True, data__keep_overlap=True, run__dir=tmp_path / "2")
    assert "e" in imported(leaky)


ONE, OTHER = {"prompt": "One.\nTwo."}, [{"criterion": "Is it other?", "weight": 1}]


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ({"id": "a"}, {"id": "b"}, 1),
        ({"id": "a"}, {"id": "b", "prompt": " One.\r\nTwo.\n"}, 1),
        ({"id": "a"}, {"rubric": JUDGED}, 1),
        ({"id": "a", "rubric": JUDGED}, {"id": "b"}, 1),
        ({"id": "a", "rubric": JUDGED}, {}, 1),
        ({"rubric": JUDGED}, {"id": "b", "rubric": JUDGED}, 1),
        ({"rubric": JUDGED}, {"id": "b", "rubric": OTHER}, 2),
        ({}, {"id": "b", "rubric": OTHER}, 2),
        ({"id": "a"}, {"id": "b", "prompt": "One. Two."}, 2),
    ],
)
def test_a_repeat_is_the_same_in_one_file_and_when_added_later(configure, tmp_path, first, second, kept):
    rows = [ONE | first, ONE | second]
    assert len(read_prompts(str(write_rows(tmp_path / "both.jsonl", rows)))) == kept
    write_rows(tmp_path / "prompts.jsonl", rows[:1])
    open_run(configure())
    add_prompts(tmp_path / "run", write_rows(tmp_path / "more.jsonl", rows[1:]))
    assert len(imported(configure())) == kept


def test_a_sample_depends_on_the_seed_and_the_ids_alone(tmp_path):
    def sample(rows, limit, seed=0, fits=lambda _: True):
        return [each.id for each in select_prompts(str(write_rows(tmp_path / "a.jsonl", rows)), fits, limit, seed)]

    rows = prompt_rows(200)
    ten = sample(rows, 10)
    assert ten == sorted(ten, key=lambda name: int(name[1:])) == sample(rows[::-1], 10)[::-1] != sample(rows, 10, 1)
    assert len(ten) == 10
    assert set(ten) < set(sample(rows, 20))
    assert len(sample(rows, 500)) == 200
    assert sample(rows, 3, fits=lambda messages: messages[0].content[-3:] in (" 1.", " 2.", " 3.")) == [
        "p1",
        "p2",
        "p3",
    ]
    with pytest.raises(FatalError, match=r"no prompts to import; left out: 200 over data\.max_prompt_tokens"):
        sample(rows, 3, fits=lambda _: False)


def test_the_quick_length_check_agrees_with_the_tokenizer(configure):
    config = configure(data__max_prompt_tokens=90)
    fits = training_rules(config, ()).fits

    @given(st.lists(st.text(max_size=30) | st.text("ab <|im_end|>", max_size=90), min_size=1, max_size=3))
    def agrees(texts):
        messages = tuple(Turn("user", text) for text in texts)
        assert fits(messages) == prompt_fits(config, messages)

    agrees()


async def test_nothing_passes_the_token_limit_and_nothing_is_cut(configure, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "long", max_position_embeddings=9000)
    frame = len(load_tokenizer(model).encode_chat((Turn("user", ""),), think=False))
    rows = [{"id": size, "prompt": "x" * (size - frame), "rubric": JUDGED} for size in (8192, 8193, 8180)]
    write_rows(tmp_path / "prompts.jsonl", rows)
    run = open_run(configure(policy__model=model))
    assert "line=2" in "".join(capsys.readouterr())
    assert sorted(column(run, "SELECT length(prompt_text) FROM prompt_lineage")) == [8180 - frame, 8192 - frame]
    engines = ScriptedEngines(advisor=ScriptedAdvisor(lambda _: yes("Also, end with a short riddle.")))
    case = Case(await run.store.read(history.revision_at, "8180", 0), ["One.", "Two."], seed=0)
    examination = await Tutor(run.config, run.templates, engines).examine(case)
    assert (examination.outcome, examination.revision) == (Outcome.REFUSED, None)
    assert "token limit" in examination.reason


async def test_an_export_imports_as_the_same_prompts_and_rubrics(configure, store_url, model, tmp_path):
    check = {"criterion": f"No comma{AWKWARD}", "weight": 12.5, "check": {"id": "punctuation:no_comma", "args": {}}}
    dialogue = [{"role": role, "content": f"{role}{AWKWARD}"} for role in ("system", "user", "assistant", "user")]
    write_rows(tmp_path / "prompts.jsonl", [{"id": "a", "prompt": dialogue, "rubric": [check]}, {"prompt": "Bare."}])
    config, sampler = configure(store__url=store_url), ScriptedSampler()
    open_run(config)
    export_data(tmp_path / "run", early := tmp_path / "early.jsonl", None)
    assert read_prompts(str(early)) == read_prompts(config.data.path)

    run = await run_to_end(config, ScriptedEngines(sampler))
    for step in (0, 1, 2):
        out = tmp_path / f"{step}.jsonl"
        assert invoke("export", "data", run.folder.path, out, *["--step", step] * (step < 2)).exit_code == 0
        prompts, rows = list(read_prompts(str(out)).values()), lines_of(out)
        with run.store.transaction() as tx:
            revisions = [history.revision_at(tx, prompt.id, step) for prompt in prompts]
        assert [(each.messages, each.rubric) for each in prompts] == [
            (each.messages, each.rubric) for each in revisions
        ]
        assert [each["text"] for each in rows[0]["constraints"]] == [each.text for each in revisions[0].constraints]
        assert [each["step"] for each in rows[0]["provenance"]["edits"]] == [1, 2][:step]
        assert (len(rows), rows[0]["provenance"]["seed_prompt"]) == (2, dialogue)
    first, encode = prompts[0].messages, load_tokenizer(model).encode_chat
    assert [turn.content for turn in first[:-1]] == [turn["content"] for turn in dialogue[:-1]]
    assert first[-1].content.startswith(f"user{AWKWARD}\nAlso")
    assert encode(first, think=False) in [ids for ids, *_ in sampler.requests]
    for out, step, message in (("0.jsonl", 0, "exists"), ("a.csv", 0, "ends in .jsonl"), ("a.jsonl", 3, "0 to 2")):
        with pytest.raises(FatalError, match=message):
            export_data(run.folder.path, tmp_path / out, step)


async def test_an_exported_base_model_has_the_learners_log_probs_and_chat_format(configure, tmp_path):
    base = tiny.save_model(tmp_path / "base", template=None)
    # The learner probes its weights only for a server.
    served = {"policy__model": base, "policy__engine": "vllm", "policy__urls": "http://127.0.0.1:1"}
    run = await run_to_end(configure(train__max_steps=1, **served))
    export_model(run.folder.path, tmp_path / "out", None)
    [probe] = map(Probe.read, run.folder.weights.path.glob("step000001*"))
    logprobs = tiny.stock_logprobs(tiny.stock_model(tmp_path / "out"), probe.token_ids[:1], probe.token_ids[1:])
    assert probe.check(logprobs.tolist(), fp32=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == load_tokenizer(base).chat_template


@pytest.mark.parametrize(
    "overrides",
    [
        ["judge.engine=vllm", "judge.device=cpu", "tutor.engine=local", "tutor.trigger=mine.py:trigger"],
        ["judge.engine=openai", "judge.urls=http://127.0.0.1:1", "judge.api_key_env=KEY", "tutor.api_key_env="],
        ["tutor.model=other", "tutor.temperature=1", "writer.temperature=0.6", "writer.thinking=true"],
        ["judge.device=cpu", "writer.model=other", "writer.device=auto"],
    ],
)
def test_a_forks_config_gives_each_role_what_it_had(config_file, overrides):
    settings = json.loads(json.dumps(shareable(load_config(str(config_file), overrides))))
    stated = [f"{key}={json.dumps(value)}" for key, value in exporting._to_state(settings).items()]
    assert json.loads(json.dumps(shareable(load_config("", stated)))) == settings


def test_roles_that_shared_an_engine_still_do_in_a_fork(configure):
    settings = json.loads(json.dumps(shareable(configure(judge__engine="vllm", judge__device="cpu"))))
    stated = [f"{key}={json.dumps(value)}" for key, value in exporting._to_state(settings).items()]
    assert load_config("", [*stated, "judge.server_args=--fast"]).writer.server_args == ("--fast",)


@pytest.fixture
def make_rubrics(config_file, tmp_path, monkeypatch):
    """Runs the command on five bare prompts and one with a rubric. Returns the requests that the writer got."""
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(1) + prompt_rows(6, rubric=None)[1:])

    async def make(reply, *overrides, out="out.jsonl", heldout=False):
        engines = ScriptedEngines(advisor=ScriptedAdvisor(reply))
        monkeypatch.setattr(pool, "Engines", lambda: engines)
        await rubrics_ahead.make_rubrics(str(config_file), overrides, tmp_path / out, heldout=heldout)
        return [question.messages[0].content for question in engines.frozen.questions]

    return make


async def test_rubrics_are_bought_once_and_serve_any_run(make_rubrics, configure, tmp_path):
    def hangs_at_the_third(question):
        return asyncio.Event().wait() if "Prompt 3." in question.messages[0].content else RUBRIC

    with pytest.raises(FatalError, match="job_seconds"):
        await make_rubrics(hangs_at_the_third, "writer.jobs=1", "run.job_seconds=0.05")

    def fails_at_the_fourth(question):
        assert not re.search("Prompt [12]", question.messages[0].content)
        return "?" if "Prompt 4." in question.messages[0].content else RUBRIC

    with pytest.raises(FatalError, match="1 prompts have no rubric"):
        await make_rubrics(fails_at_the_fourth)
    [request] = await make_rubrics(lambda _: RUBRIC)
    assert "Prompt 4." in request
    assert await make_rubrics(lambda _: RUBRIC) == []
    assert [file.name for file in tmp_path.glob("out*")] == ["out.jsonl"]
    assert [row["rubric"] for row in lines_of(tmp_path / "out.jsonl")] == [JUDGED] + [
        json.loads(RUBRIC)["criteria"]
    ] * 5
    run = open_run(configure(data__path=tmp_path / "out.jsonl"))
    assert column(run, "SELECT count(*) FROM prompt_lineage") == [6]


async def test_rubrics_follow_the_sample_and_overwrite_nothing_else(make_rubrics, configure, tmp_path):
    asked = await make_rubrics(lambda _: RUBRIC, "data.limit=3")
    assert [row["id"] for row in lines_of(tmp_path / "out.jsonl")] == imported(configure(data__limit=3))
    assert len(asked + await make_rubrics(lambda _: RUBRIC)) == 5
    with pytest.raises(FatalError, match="not from this config's prompts"):
        await make_rubrics(lambda _: RUBRIC, "data.limit=3")
    with pytest.raises(FatalError, match="a file that the config reads"):
        await make_rubrics(lambda _: RUBRIC, out="prompts.jsonl")
    heldout = write_rows(tmp_path / "heldout.jsonl", [{"prompt": "Unseen."}])
    [request] = await make_rubrics(lambda _: RUBRIC, f"data.heldout={heldout}", out="held.jsonl", heldout=True)
    assert "Unseen." in request


async def test_rubrics_start_the_writers_servers_alone(make_rubrics, monkeypatch):
    planned = []

    def with_servers(config, work, frozen):
        planned.extend((each.role, each.port) for each in launches(config))
        return work

    monkeypatch.setattr(serving, "check_servers", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(serving, "with_servers", with_servers)
    await make_rubrics(
        lambda _: RUBRIC, "policy.engine=vllm", "policy.device=cpu", "judge.engine=vllm", "judge.device=cpu"
    )
    assert planned == [("writer", 8200)]

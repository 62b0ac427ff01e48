"""`streamrl fit` and `streamrl distill`, end to end on tiny models."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

from streamrl.cli import terminal
from streamrl.cli.app import app
from streamrl.cli.fitting.distilling import distill
from streamrl.cli.fitting.stages import Stages
from streamrl.engines.local.engine import LocalEngine
from streamrl.errors import BadReplyError, CutOffError
from streamrl.fitting import sft
from streamrl.fitting.examples import Encoder
from streamrl.fitting.recipe import Recipe
from streamrl.modeling.devices import open_device
from streamrl.prompts import Turn
from streamrl.tokenizer import load_tokenizer
from tests import tiny
from tests.commands import ask_sqlite
from tests.conftest import on_servers, prompt_rows, write_rows
from tests.fake_servers import FakeVllm
from tests.fakes import ScriptedAdvisor

QUICK = ("--epochs=1", "--batch=4", "--learning-rate=1e-3")


class StoppedError(BaseException):
    pass


@pytest.fixture
def streamrl(monkeypatch):
    def stop(_, message):
        raise StoppedError(message)

    def run(*words):
        result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    monkeypatch.setattr(terminal, "exit_now", stop)
    return run


@pytest.fixture
def advisor(monkeypatch):
    """Random weights would fill a form too slowly. `models` notes which one each question went to."""
    scripted = ScriptedAdvisor()
    scripted.models = []

    async def answer(engine, question):
        scripted.models.append(engine._model.name_or_path)
        return await scripted.answer(question)

    monkeypatch.setattr(LocalEngine, "answer", answer)
    return scripted


@pytest.fixture
def trained_on(monkeypatch):
    """The ids of each example that reaches TRL."""
    seen, trainer = [], sft.SFTTrainer

    def spy(*args, train_dataset, **options):
        seen.extend(train_dataset)
        return trainer(*args, train_dataset=train_dataset, **options)

    monkeypatch.setattr(sft, "SFTTrainer", spy)
    return seen


def requests_and_replies(model, rows):
    tokenizer = load_tokenizer(model)
    return {
        tuple(row["input_ids"][: row["labels"].count(sft.NO_LOSS)]): tokenizer.decode(
            [token for token in row["labels"] if token != sft.NO_LOSS]
        )
        for row in rows
    }


@pytest.mark.parametrize("rank", [0, 4])
def test_fine_tuning_teaches_the_reply_resumes_exactly_and_gives_an_ordinary_folder(
    model, configure, tmp_path, monkeypatch, rank
):
    examples = [Encoder(model).encode((Turn("user", "Hi"),), reply) for reply in ("Hello", "Hey")]
    steps = []

    def tune(name, crash_at=None):
        def on_step(step, *_):
            steps.append(step)
            if step == crash_at:
                raise StoppedError

        config = configure(train__lora_rank=rank)
        sft.fine_tune(model, examples, Recipe(2, 1, 1e-2), config, open_device("cpu", model), tmp_path / name, on_step)
        return tiny.stock_model(tmp_path / name)

    whole = tune("whole")
    monkeypatch.setattr(sft, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(StoppedError):
        tune("resumed", crash_at=3)
    assert not (tmp_path / "resumed").exists()
    (tmp_path / "resumed.training" / "checkpoint-3").mkdir()
    resumed = tune("resumed")

    assert steps == [1, 2, 3, 4, 1, 2, 3, 3, 4]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    before, after = (
        tiny.stock_logprobs(each, examples[0].prompt_ids, examples[0].reply_ids).sum()
        for each in (tiny.stock_model(model), whole)
    )
    assert after > before + 1
    assert whole.generation_config.eos_token_id == [tiny.END_OF_TURN, tiny.END_OF_TEXT]
    assert load_tokenizer(str(tmp_path / "whole")).digest() == load_tokenizer(model).digest()


def test_fit_rubrics_measures_both_models_on_unseen_prompts(streamrl, config_file, model, advisor, trained_on):
    rubric = [{"criterion": "Does the response help?", "weight": 80}, {"criterion": "Is it in French?", "weight": 20}]
    rows, out = write_rows(config_file.with_name("rubrics.jsonl"), prompt_rows(8, rubric)), config_file.with_name("out")
    command = ("fit", "rubrics", config_file, rows, out, "--heldout=0.25", *QUICK)
    result = streamrl(*command)

    assert result["rows"] == {"trained": 6, "skipped": 0, "held_out": 2}
    figures = {"precision": 1, "recall": 0.5, "f1": 2 / 3, "f1_on_other_prompts": 2 / 3, "failed": 0}
    assert result["figures"] == {"before": figures, "after": figures}
    assert advisor.models == [model] * 2 + [result["settings"]["writer.model"]] * 2
    taught, tokenizer = requests_and_replies(model, trained_on), load_tokenizer(model)
    assert set(taught.values()) == {json.dumps({"criteria": rubric})}
    asked = {tokenizer.decode(tokenizer.encode_chat(each.messages, think=each.think)) for each in advisor.questions}
    requests = {tokenizer.decode(list(ids)) for ids in taught}
    assert len(asked | requests) == 8
    assert len({re.sub(r"Prompt \d", "", text) for text in asked | requests}) == 1

    assert streamrl(*command) == result
    assert (len(advisor.questions), len(trained_on)) == (4, 6)
    write_rows(rows, prompt_rows(9, rubric))
    with pytest.raises(StoppedError, match="the training data was"):
        streamrl(*command)
    write_rows(rows, prompt_rows(8, rubric))
    with pytest.raises(StoppedError, match="--epochs was 1 and is now 2"):
        streamrl(*command, "--epochs=2")
    shutil.rmtree(out / "model")
    streamrl(*command, "--epochs=2")
    assert advisor.models[4:] == [str(out / "model")] * 2
    write_rows(rows, [*prompt_rows(2, rubric), {"prompt": "Bare."}])
    with pytest.raises(StoppedError, match="line 3: the row has no rubric"):
        streamrl(*command)


def test_one_held_out_rubric_has_no_other_prompt_to_be_held_against(streamrl, config_file, advisor):
    rows = write_rows(config_file.with_name("rubrics.jsonl"), prompt_rows(2, ["Does the response help?"]))
    after = streamrl("fit", "rubrics", config_file, rows, config_file.with_name("out"), *QUICK)["figures"]["after"]
    assert (after["f1"], after["f1_on_other_prompts"]) == (1, None)


@pytest.mark.slow
def test_fit_verifier_runs_sft_and_then_grpo_through_the_pipeline(streamrl, config_file, model, advisor, trained_on):
    labels = [{"criterion": f"Is it {met}?", "reason": "Plain.", "met": met} for met in ("yes", "yes", "no")]
    rows = [{"prompt": f"Prompt {number}.", "response": "Hi", "labels": labels} for number in range(5)]
    out = config_file.with_name("out")
    command = ("fit", "verifier", config_file, write_rows(config_file.with_name("labels.jsonl"), rows), out, *QUICK)
    command += ("--set=judge.max_tokens=4", "--set=train.epochs=1", "--set=judge.guards=true")
    result = streamrl(*command)

    assert result["rows"] == {"for_sft": 2, "skipped": 0, "for_grpo": 2, "held_out": 1}
    assert list(result["figures"]) == ["majority", "before", "after SFT", "after GRPO"]
    assert result["figures"]["majority"]["f1_met"] == 0.8
    assert (result["settings"]["tutor.model"], result["settings"]["writer.model"]) == (model, model)
    assert advisor.models == [model, str(out / "sft"), str(out / "model")]
    scored = ask_sqlite(out / "grpo", "SELECT criterion, count(score) FROM criterion_scores GROUP BY 1")
    assert scored == [(f"Agrees with label {number}", 8) for number in (1, 2, 3)]
    assert load_tokenizer(result["settings"]["judge.model"]).digest() == load_tokenizer(model).digest()

    (out / "model").rename(out / "model.new")
    assert streamrl(*command) == result
    assert (out / "model" / "model.safetensors").exists()
    assert (len(advisor.questions), len(trained_on)) == (3, 2)
    for changed, message in (("--grpo=0", "the training data was"), ("--set=judge.max_tokens=5", "for GRPO was 4")):
        with pytest.raises(StoppedError, match=message):
            streamrl(*command, changed)
    placed = streamrl(*command, f"--set=writer.model={model}", "--set=tutor.trigger=none")
    assert list(placed["settings"]) == ["judge.model", "judge.kind", "judge.thinking"]


def test_distill_buys_each_answer_once_and_trains_on_those_that_came(streamrl, config_file, model, advisor, trained_on):
    def reply(question, crash):
        if question.messages[0].content == "Prompt 2.":
            raise CutOffError("cut off", "On")
        if question.messages[0].content == crash:
            raise OSError("the power failed")
        return f"On {question.messages[0].content}"

    command = ("distill", config_file, config_file.with_name("out"), "--set=tutor.jobs=1", "--set=tutor.attempts=1")
    advisor.reply = lambda question: reply(question, "Prompt 5.")
    with pytest.raises(StoppedError, match="the power failed"):
        streamrl(*command)
    advisor.reply = lambda question: reply(question, None)
    result = streamrl(*command)

    assert result["rows"] == {"trained": 7, "skipped": 0, "unanswered": 1}
    assert len(advisor.questions) == 9
    prompts = [f"Prompt {number}." for number in range(8) if number != 2]
    encode = load_tokenizer(model).encode_chat
    wanted = {tuple(encode((Turn("user", each),), think=False)): f"On {each}" for each in prompts}
    assert requests_and_replies(model, trained_on) == wanted
    assert Path(result["settings"]["policy.model"], "model.safetensors").exists()

    advisor.reply = lambda _: "At last."
    with pytest.raises(StoppedError, match=r"tutor\.max_tokens was"):
        streamrl(*command, "--set=tutor.max_tokens=9000")
    assert len(advisor.questions) == 9
    shutil.rmtree(result["settings"]["policy.model"])
    assert streamrl(*command, "--set=tutor.max_tokens=9000")["rows"]["trained"] == 8
    assert len(advisor.questions) == 10


def test_distill_outlives_a_server_that_is_bad_for_a_while(streamrl, config_file, advisor):
    def flaky(question):
        if len(advisor.questions) == 1:
            raise BadReplyError("the server failed")
        return f"Answer {question.seed}."

    command = ("distill", config_file, config_file.with_name("out"), "--set=data.limit=2", *QUICK)
    advisor.reply = lambda _: ""
    with pytest.raises(StoppedError, match=r"answered no prompt.*delete the replies in .*replies\.db"):
        streamrl(*command)
    (command[2] / "replies.db").unlink()
    advisor.reply, advisor.questions = flaky, []
    assert streamrl(*command) == streamrl(*command)
    assert len(advisor.questions) == 3


async def test_distill_needs_only_the_tutors_server_and_teaches_a_base_model_our_format(
    configure, start_server, tmp_path
):
    base, server = tiny.save_model(tmp_path / "base", template=None), await start_server(FakeVllm)
    config = configure(
        policy__model=base, policy__engine="vllm", policy__device="cpu", data__limit=2, **on_servers("tutor", server)
    )
    (tmp_path / "out").mkdir()
    result = await distill(Stages("", (), config, tmp_path / "out"), Recipe(epochs=1))
    assert result.rows == {"trained": 2, "skipped": 0, "unanswered": 0}
    tokenizer = AutoTokenizer.from_pretrained(result.settings["policy.model"])
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True
    )
    assert chat == "User: Hi\n\nAssistant:"

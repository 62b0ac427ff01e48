"""Config files and data files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.config_files import load_config
from streamrl.data import read_prompts, select_prompts
from streamrl.errors import FatalError
from streamrl.prompts import Turn
from streamrl.store import history
from streamrl.tokenizer import load_tokenizer
from streamrl.workers.run import open_run
from tests.conftest import prompt_rows, write_rows

ROOT = Path(__file__).parents[1]


def test_paths_follow_the_file_and_overrides_the_current_folder(config_file, monkeypatch):
    monkeypatch.chdir("/")
    config = load_config(str(config_file), ["data.heldout=here.jsonl", "train.learning_rate = 2e-5", "tutor.every="])
    assert (config.data.path, config.data.heldout) == (str(config_file.parent / "prompts.jsonl"), "/here.jsonl")
    assert (config.train.learning_rate, config.tutor.every, config.tutor.model) == (2e-5, None, config.judge.model)


@pytest.mark.parametrize("empty", ["", '""', "''"])
def test_heldout_can_be_switched_off(empty):
    assert load_config("quickstart", [f"data.heldout={empty}"]).data.heldout == ""


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learning_rat=1", "did you mean train.learning_rate"),
        ("epochs=1", "did you mean train.epochs"),
        ("train.epochs=-1", "bad value for train.epochs"),
        ("train.epochs=1.5", "bad value for train.epochs"),
        ("train.kl=nan", "bad value for train.kl"),
        ("sampling.temperature=0", "bad value for sampling.temperature"),
        ("judge.kind=logits", "choose from logit, reasoning"),
        ("policy.model=", "policy.model is not set"),
        ("bus.url=nats://me:se/cret@127.0.0.1", "^(?!.*cret).*percent-encode"),
        ("store.url=postgresql://me:se@cret@127.0.0.1/db", "^(?!.*cret).*percent-encode"),
        ("judge.engine=openai", "judge.urls is not set"),
        ("policy.engine=openai", "takes no weights"),
        ("policy.urls=http://127.0.0.1:1", "choose vllm or sglang"),
        ("train.epochs", "key=value"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(FatalError, match=message):
        load_config("quickstart", [override])


def test_the_paper_preset_is_the_published_recipe():
    config = load_config("paper", ["data.path=x"])
    train, sampling = config.train, config.sampling
    assert (config.policy.model, config.tutor.model) == ("Qwen/Qwen3-1.7B", "Qwen/Qwen3-8B")
    assert (train.batch_prompts // train.minibatch_prompts, train.learning_rate, train.warmup_steps) == (4, 5e-6, 25)
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.max_tokens) == (0.6, 0.95, 20, 4096)


def test_the_config_reference_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference.py"], text=True)
    assert (ROOT / "docs/configuration.md").read_text() == generated, "run make docs"


@given(
    texts=st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4, unique=True),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    bom=st.sampled_from(["", "\ufeff"]),
)
def test_text_survives_however_the_file_is_saved(tmp_path_factory, texts, newline, bom):
    texts = [text + "\u2028\x85" for text in texts]
    path = tmp_path_factory.getbasetemp() / "saved.jsonl"
    path.write_bytes((bom + newline.join(json.dumps({"prompt": text}, ensure_ascii=False) for text in texts)).encode())
    assert [prompt.messages[0].content for prompt in read_prompts(str(path)).values()] == texts


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "x"}, "missing required field `prompt`"),
        ({"prompt": " "}, "not empty"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": [{"role": "assistant", "content": "x"}]}, "user turn"),
        ({"prompt": "x", "id": "p0"}, "also line 1"),
        ({"prompt": "x", "rubric": []}, "weight above 0"),
        ({"prompt": "x", "rubric": [{"criterion": "c", "weight": -1}]}, "0 or more"),
        ({"prompt": "x", "rubric": [{"criterion": "c", "weight": 1, "chek": {}}]}, "unknown field `chek`"),
        ({"prompt": "x", "rubric": [{"criterion": "c", "weight": 1, "check": {"id": "punctuation"}}]}, "no_comma"),
        ({"prompt": "x", "rubric": [{"criterion": "c", "weight": 1, "check": {"id": "keywords:existence"}}]}, "args"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, row, message):
    with pytest.raises(FatalError, match=f"line 2: .*{message}"):
        read_prompts(str(write_rows(tmp_path / "rows.jsonl", [*prompt_rows(1), row])))


def test_a_prompt_at_the_limit_is_kept_and_one_over_it_reported(configure, model, tmp_path, capsys):
    write_rows(tmp_path / "prompts.jsonl", [{"id": n, "prompt": "x" * n} for n in (50, 51)])
    limit = len(load_tokenizer(model).encode_chat((Turn("user", "x" * 50),), think=False))
    with open_run(configure(data__max_prompt_tokens=limit)).store.transaction() as tx:
        assert history.prompt_ids(tx, "train") == ["50"]
    assert "line=2" in "".join(capsys.readouterr())


def test_a_seeded_sample_of_real_prompts(shared_data):
    path = str(shared_data / "arena_hard" / "question_v0.1.jsonl")
    first, again, other = (select_prompts(path, lambda _: True, 16, seed) for seed in (0, 0, 1))
    assert len(read_prompts(path)) == 500
    assert len(first) == 16
    assert first == again != other

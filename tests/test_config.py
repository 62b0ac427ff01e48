"""Config files."""

import subprocess
import sys
from pathlib import Path

import pytest

from streamrl.config_files import load_config, shareable
from streamrl.errors import FatalError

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


def test_what_up_sets_for_one_process_is_not_recorded_as_the_runs():
    assert shareable(load_config("quickstart", ["run.drain_seconds=0", "metrics.port=9"])) == shareable(
        load_config("quickstart")
    )

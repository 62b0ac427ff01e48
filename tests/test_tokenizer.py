import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from streamrl.prompts import Turn
from streamrl.tokenizer import Tokenizer, load_tokenizer
from tests import tiny
from tests.conftest import SMALL_MODEL

HELLO = (Turn("user", "Hello"),)


@pytest.mark.parametrize(
    ("template", "bos", "expected"), [("{{ bos_token }}" + tiny.CHAT, True, 1), (None, True, 1), (tiny.CHAT, False, 0)]
)
def test_bos_is_neither_doubled_nor_lost(tmp_path, template, bos, expected):
    tiny.save_tokenizer(tmp_path, template, bos)
    assert Tokenizer(tmp_path).encode_chat(HELLO, think=False).count(tiny.BOS) == expected


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<s>", "<", "|", "x", "\n"]), max_size=8).map("".join))
def test_control_tokens_in_a_message_stay_text(model, text):
    tokenizer = load_tokenizer(model)
    ids = tokenizer.encode_chat((Turn("user", text),), think=True)
    assert (ids.count(tiny.END_OF_TURN), ids.count(tiny.BOS)) == (1, 0)
    assert tokenizer.decode(ids) == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_a_template_that_always_opens_thinking(tmp_path):
    tiny.save_tokenizer(tmp_path, tiny.CHAT + "<think>\n")
    tokenizer = Tokenizer(tmp_path)
    thinking, plain = (tokenizer.encode_chat(HELLO, think=think) for think in (True, False))
    assert tokenizer.answer(thinking, "maybe 20") == ""
    assert tokenizer.answer(thinking, "maybe 20</think>85") == "85"
    assert tokenizer.answer(plain, "85") == "85"


def test_a_real_chat_is_encoded_as_transformers_does():
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add 12 and 345 😀"}]
    expected = AutoTokenizer.from_pretrained(SMALL_MODEL).apply_chat_template(turns, add_generation_prompt=True)
    actual = load_tokenizer(SMALL_MODEL).encode_chat(tuple(Turn(**turn) for turn in turns), think=True)
    assert actual == expected["input_ids"]


def test_truncation_saved_with_a_tokenizer_is_ignored(tmp_path):
    tiny.save_tokenizer(tmp_path)
    backend = Tokenizer(tmp_path).backend
    backend.enable_truncation(8)
    backend.enable_padding(length=200)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert len(Tokenizer(tmp_path).encode("x" * 100)) == 100


def test_a_base_model_is_shown_a_transcript(tmp_path):
    tiny.save_tokenizer(tmp_path, None)
    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode_chat((Turn("system", "Be brief."), *HELLO), think=True)
    assert tokenizer.decode(ids) == "System: Be brief.\n\nUser: Hello\n\nAssistant:"

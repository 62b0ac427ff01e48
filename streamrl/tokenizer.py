"""A model's chat format, stop tokens and window, without importing torch."""

import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from streamrl import thinking
from streamrl.hub import model_folder
from streamrl.prompts import Conversation
from streamrl.seeds import digest

# A Unicode noncharacter, which marks where text is cut so that it cannot be read as a control token.
_CUT = "\ufdd0"
# For a base model that has none.
PLAIN_CHAT = (
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.backend = self._tokenizer.backend_tokenizer
        # A fine-tuned model's tokenizer.json often remembers how its training data was cut and padded.
        self.backend.no_truncation()
        self.backend.no_padding()
        if self._tokenizer.chat_template is None:
            adds_bos = self.backend.encode("").ids[:1] == [self._tokenizer.bos_token_id]
            self._tokenizer.chat_template = "{{ bos_token }}" * adds_bos + PLAIN_CHAT
        self.chat_template: str = self._tokenizer.get_chat_template()
        config, generation = (_read_json(folder / name) for name in ("config.json", "generation_config.json"))
        self.context: int = config.get("max_position_embeddings") or self._tokenizer.model_max_length
        self.stop_ids: set[int] = set()
        for ids in (config.get("eos_token_id"), generation.get("eos_token_id"), self._tokenizer.eos_token_id):
            self.stop_ids |= set(ids if isinstance(ids, list) else [ids]) - {None}
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self.control_token = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode_chat(self, messages: Conversation, *, think: bool) -> list[int]:
        return self.encode_chats([messages], think=think)[0]

    def encode_chats(self, conversations: Sequence[Conversation], *, think: bool) -> list[list[int]]:
        """The ids that ask for the next assistant turn. A control token inside a message stays plain text."""
        pieces = [self._render(messages, think).split(_CUT) for messages in conversations]
        # A chat template writes its own BOS. The batch call lets go of the GIL.
        starts = self.backend.encode_batch_fast([first for first, *_ in pieces], add_special_tokens=False)
        return [
            start.ids + [token for piece in rest for token in self.encode(piece)]
            for start, (_, *rest) in zip(starts, pieces, strict=True)
        ]

    def _render(self, messages: Conversation, think: bool) -> str:
        turns = [{"role": turn.role, "content": self.control_token.sub(_cut, turn.content)} for turn in messages]
        text = str(
            self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=think
            )
        )
        return text + f"\n{thinking.CLOSE}\n\n" if not think and text.rstrip().endswith(thinking.OPEN) else text

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.backend.encode(text, add_special_tokens=False).ids
        return ids

    def digest(self) -> str:
        """Changes with the vocabulary, the chat template or the stop tokens."""
        vocabulary = sorted(self.backend.get_vocab().items())
        return digest(str(vocabulary), self.chat_template, *sorted(self.stop_ids))

    def choice_ids(self, choices: Sequence[str]) -> list[int]:
        """The token with which each choice begins. Some tokenizers put one for a space in front of it."""
        return [next(token for token in self.encode(each) if self.backend.decode([token]).strip()) for each in choices]

    def decode(self, ids: list[int]) -> str:
        return self.decode_all([ids])[0]

    def decode_all(self, sequences: Sequence[list[int]]) -> list[str]:
        """Without the stop token that ends each. The batch call lets go of the GIL."""
        trimmed = [ids[:-1] if ids and ids[-1] in self.stop_ids else ids for ids in sequences]
        texts: list[str] = self.backend.decode_batch(trimmed, skip_special_tokens=False)
        return texts

    def opens_thinking(self, prompt_ids: list[int]) -> bool:
        return self.decode(prompt_ids[-8:]).rstrip().endswith(thinking.OPEN)

    def answer(self, prompt_ids: list[int], response: str) -> str:
        return thinking.strip_thinking(response, opened=self.opens_thinking(prompt_ids))


@cache
def load_tokenizer(model: str) -> Tokenizer:
    return Tokenizer(model_folder(model, weights=False))


def _cut(token: re.Match[str]) -> str:
    return token[0][0] + _CUT + token[0][1:]


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}

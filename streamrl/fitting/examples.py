"""Training examples, as the token ids that a run will send and should get back."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec
import structlog

from streamrl.errors import FatalError
from streamrl.hub import model_folder
from streamrl.prompts import Conversation, Turn
from streamrl.tokenizer import Tokenizer, load_tokenizer

T = TypeVar("T")

log = structlog.get_logger()


class Example(msgspec.Struct, frozen=True):
    prompt_ids: list[int]
    reply_ids: list[int]

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.reply_ids)


class Encoder:
    """Replies hold no thinking, so requests are encoded with it off."""

    def __init__(self, model: str) -> None:
        self._requests = load_tokenizer(model)
        self.context = self._requests.context
        # A copy for which a control token inside a reply is plain text.
        self._replies = Tokenizer(model_folder(model, weights=False))
        self._replies.backend.encode_special_tokens = True
        if not (stops := self._requests.stop_ids):
            raise FatalError(f"{model} has no stop token to end a reply with; set eos_token_id in its config.json")
        # Of several, the right one is that with which the chat template closes a turn.
        chat = self._requests.encode_chat((Turn("user", "?"), Turn("assistant", "!"), Turn("user", "?")), think=False)
        self._stop = next((token for token in reversed(chat) if token in stops), min(stops))

    def encode(self, request: Conversation, reply: str) -> Example:
        return Example(self._requests.encode_chat(request, think=False), [*self._replies.encode(reply), self._stop])


def encode_rows(model: str, rows: Mapping[str, T], exchange: Callable[[T], tuple[Conversation, str]]) -> list[Example]:
    """Each row's request and reply. Nothing is cut: a row that cannot be taught whole is reported and left out."""
    encoder, examples = Encoder(model), []
    for name, row in rows.items():
        try:
            example = encoder.encode(*exchange(row))
            if len(example) > encoder.context:
                raise ValueError(f"{len(example)} tokens do not fit a context of {encoder.context}")
            examples.append(example)
        except ValueError as error:
            log.warning("skipped a row", row=name, cause=str(error))
    if not examples:
        raise FatalError("no row is left to train on; the warnings above say why")
    return examples

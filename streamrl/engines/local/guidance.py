"""Holding a reply to its form, once the model has finished thinking."""

import math

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from streamrl import thinking
from streamrl.engines.base import Form, Regex
from streamrl.errors import BadReplyError
from streamrl.tokenizer import Tokenizer


class Guide:
    """One reply's progress through its form."""

    def __init__(self, matcher: LLMatcher, may_open: int | None, close: int | None, is_thinking: bool) -> None:
        self._matcher = matcher
        self._may_open = may_open
        self._close = close
        self._thinking = is_thinking

    def restrict(self, logits: Tensor) -> None:
        if self._thinking:
            return
        banned = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) == 0
        if self._may_open is not None:
            banned[self._may_open] = False
        logits.masked_fill_(banned[: len(logits)].to(logits.device), -math.inf)

    def advance(self, token: int) -> None:
        if self._thinking:
            self._thinking = token != self._close
        elif token == self._may_open:
            self._thinking = True
        else:
            self._matcher.consume_token(token)
        self._may_open = None

    @property
    def stopped(self) -> bool:
        return self._matcher.is_stopped()


class Guides:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        size = max(vocabulary, tokenizer.backend.get_vocab_size())
        self._tokens = LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=sorted(tokenizer.stop_ids))
        self._open, self._close = map(tokenizer.backend.token_to_id, (thinking.OPEN, thinking.CLOSE))

    def start(self, form: Form, prompt_ids: list[int], *, think: bool) -> Guide:
        if isinstance(form, Regex):
            grammar = LLMatcher.grammar_from_regex(form.pattern)
        else:
            grammar = LLMatcher.grammar_from_json_schema(form.with_layout)
        matcher = LLMatcher(self._tokens, grammar, log_level=0)
        if matcher.is_error():
            raise BadReplyError(f"the reply's form cannot be enforced: {matcher.get_error()}")
        return Guide(matcher, self._open if think else None, self._close, self._tokenizer.opens_thinking(prompt_ids))

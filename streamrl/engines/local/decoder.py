"""Continuous batching: rows join and leave between tokens."""

import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from streamrl.engines.base import Sampling
from streamrl.engines.local.cache import Cache, DecodeLayout, PrefillLayout
from streamrl.engines.local.guidance import Guide
from streamrl.engines.local.sampling import draw
from streamrl.modeling.forward import hidden_states, output_logits, tree_states
from streamrl.modeling.tree import build_tree, split_by_budget

PREFILL_TOKENS = 8192


@dataclass(eq=False)
class Row:
    prompt_ids: list[int]
    sampling: Sampling
    randomness: random.Random
    guide: Guide | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    version: int = 0
    stopped: bool = False
    abandoned: bool = False
    own_cache: dict[str, object] = field(default_factory=dict)

    @property
    def longest(self) -> int:
        return len(self.prompt_ids) + self.sampling.max_tokens

    @property
    def finished(self) -> bool:
        return self.stopped or self.abandoned or len(self.token_ids) == self.sampling.max_tokens


class Decoder:
    """Not thread-safe, but for appending to `waiting` and marking a row as abandoned."""

    def __init__(self, model: PreTrainedModel, stop_ids: set[int], cache_tokens: int) -> None:
        self.version = 0
        self.waiting: deque[Row] = deque()
        self._model = model
        self._stop_ids = stop_ids
        self._cache_tokens = cache_tokens
        self._rows: list[Row] = []
        self._cache = Cache()

    @torch.no_grad()
    def advance(self) -> list[Row]:
        """Give each running row one more token, and each row that now fits its first. Returns those that ended."""
        states = [self._decode()] if self._rows else []
        states += self._prefill(self._admit())
        if states:
            self._extend(output_logits(self._model, torch.cat(states)))
        return self._retire()

    def reset(self) -> list[Row]:
        """Give up the running rows, and free the cache."""
        rows, self._rows, self._cache = self._rows, [], Cache()
        return rows

    def _decode(self) -> Tensor:
        positions = [len(row.prompt_ids) + len(row.token_ids) - 1 for row in self._rows]
        tokens = np.array([row.token_ids[-1] for row in self._rows])
        layout = DecodeLayout(self._cache, positions, self._model.device)
        return hidden_states(self._model, tokens, np.array(positions), layout)

    def _admit(self) -> list[Row]:
        running = len(self._rows)
        length = max((row.longest for row in self._rows), default=0)
        while self.waiting:
            needed = max(length, self.waiting[0].longest)
            if self._rows and (len(self._rows) + 1) * needed > self._cache_tokens:
                break
            row = self.waiting.popleft()
            if not row.abandoned:
                row.version, length = self.version, needed
                self._rows.append(row)
        self._cache.reserve(len(self._rows), length, self._cache_tokens)
        return self._rows[running:]

    def _prefill(self, rows: list[Row]) -> list[Tensor]:
        prompts = [row.prompt_ids for row in rows]
        states = []
        for part in split_by_budget(prompts, PREFILL_TOKENS):
            tree = build_tree(prompts[part])
            layout = PrefillLayout(tree, self._cache, len(self._rows) - len(rows) + part.start, self._model.device)
            states.append(tree_states(self._model, tree, np.array([path[-1] for path in tree.paths]), layout))
        return states

    def _extend(self, logits: Tensor) -> None:
        alike: dict[Sampling, list[int]] = {}
        for index, row in enumerate(self._rows):
            alike.setdefault(row.sampling, []).append(index)
            if row.guide:
                row.guide.restrict(logits[index])
        for sampling, indices in alike.items():
            rows = [self._rows[index] for index in indices]
            drawn = draw(logits[indices], sampling, [row.randomness.random() for row in rows])
            for row, token, logprob in zip(rows, *drawn, strict=True):
                row.token_ids.append(token)
                row.logprobs.append(logprob)
                if row.guide:
                    row.guide.advance(token)
                row.stopped = token in self._stop_ids or bool(row.guide and row.guide.stopped)

    def _retire(self) -> list[Row]:
        ended = []
        for index in reversed(range(len(self._rows))):
            if self._rows[index].finished:
                ended.append(self._rows[index])
                last = self._rows.pop()
                if index < len(self._rows):
                    self._rows[index] = last
                    self._cache.move(len(self._rows), index)
        if not self._rows:
            self.reset()
        return ended

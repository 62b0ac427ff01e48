"""Decoding for a model that cannot be packed: each row on its own, with the model's own cache."""

from typing import Any

import torch
from torch import Tensor

from streamrl.engines.local.decoder import Decoder, Row

# What models of different families and releases call it.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class StockDecoder(Decoder):
    def _decode(self) -> Tensor:
        return torch.cat([self._forward(row, row.token_ids[-1:]) for row in self._rows])

    def _prefill(self, rows: list[Row]) -> list[Tensor]:
        return [self._forward(row, row.prompt_ids) for row in rows]

    def _forward(self, row: Row, tokens: list[int]) -> Tensor:
        inputs = torch.tensor([tokens], device=self._model.device)
        output: Any = self._model(inputs, use_cache=True, logits_to_keep=1, **row.own_cache)
        row.own_cache = {name: value for name, value in output.items() if name in CACHE_NAMES}
        logits: Tensor = output.logits[:, -1]
        return logits

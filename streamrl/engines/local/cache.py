"""The key-value cache of the rows being generated, and the attention layouts that fill and read it."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from streamrl.modeling.attention import TreeLayout
from streamrl.modeling.tree import TokenTree


class Cache:
    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}
        self._rows = self._length = 0

    def reserve(self, rows: int, length: int, most_tokens: int) -> None:
        if rows > self._rows or length > self._length:
            # Growing copies everything, so it leaves room for more rows than have come so far.
            self._rows, self._length = max(rows, min(rows * 3 // 2, most_tokens // length)), length

    def layer(self, index: int, like: Tensor) -> Tensor:
        """Keys and values, [2, rows, heads, length, head_dim], resized to what was reserved."""
        shape = (2, self._rows, like.shape[1], self._length, like.shape[3])
        old = self._layers.get(index)
        if old is None or old.shape != shape:
            self._layers[index] = like.new_zeros(shape)
            if old is not None:
                kept = old[:, : self._rows, :, : self._length]
                self._layers[index][:, : kept.shape[1], :, : kept.shape[3]] = kept
        return self._layers[index]

    def move(self, source: int, target: int) -> None:
        for layer in self._layers.values():
            layer[:, target] = layer[:, source]


class PrefillLayout(TreeLayout):
    """Computes shared prompts once, and copies each one's keys and values to its row."""

    def __init__(self, tree: TokenTree, cache: Cache, first_row: int, device: torch.device) -> None:
        super().__init__(tree, device)
        self._cache = cache
        self._paths = {row: torch.as_tensor(path, device=device) for row, path in enumerate(tree.paths, first_row)}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        stored, fresh = self._cache.layer(layer, key), torch.cat([key, value])
        for row, path in self._paths.items():
            stored[:, row, :, : len(path)] = fresh.index_select(2, path)
        return super().attend(layer, query, key, value, scale)


class DecodeLayout:
    """One new token for each row."""

    def __init__(self, cache: Cache, positions: list[int], device: torch.device) -> None:
        self._cache = cache
        self._length = max(positions) + 1
        self._positions = torch.tensor(positions, device=device)
        self._rows = torch.arange(len(positions), device=device)
        self._mask = (torch.arange(self._length, device=device) <= self._positions[:, None])[:, None, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        _, heads, rows, width = query.shape
        keys, values = self._cache.layer(layer, key)[:, :rows, :, : self._length]
        keys[self._rows, :, self._positions] = key[0].transpose(0, 1)
        values[self._rows, :, self._positions] = value[0].transpose(0, 1)
        # Query heads that share a key head stand in the token dimension, so that keys are never repeated.
        grouped = query[0].transpose(0, 1).reshape(rows, key.shape[1], -1, width)
        output = scaled_dot_product_attention(grouped, keys, values, attn_mask=self._mask, scale=scale)
        return output.reshape(rows, heads, -1).transpose(0, 1)[None]

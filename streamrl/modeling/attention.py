"""Attention over packed tokens, plugged into stock transformers models."""

import inspect
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from streamrl.modeling.tree import TokenTree

IMPLEMENTATION = "streamrl_packed"
# Past this many gathered keys a token, gathering again in the backward pass beats keeping them.
KEPT_KEYS_A_TOKEN = 3

# The kernel has always taken fewer key heads than query heads, but only later torch releases ask to be told.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class Layout(Protocol):
    """Decides which tokens see which. Tensors are [1, heads, tokens, head_dim]."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


class TreeLayout:
    """Each segment attends to its ancestors' keys and its own, so no mask over the whole tree ever exists."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self._device = device
        self._lengths = [segment.length for segment in tree.segments]
        self._visible = [(*segment.ancestors, index) for index, segment in enumerate(tree.segments)]
        self._key_lengths = [sum(self._lengths[index] for index in visible) for visible in self._visible]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Under autocast the rotary embedding leaves queries and keys in fp32.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if not (value.is_cuda and value.dtype is torch.bfloat16):
            return self._by_segment(query, key, value, scale)
        if sum(self._key_lengths) <= KEPT_KEYS_A_TOKEN * sum(self._lengths):
            return self.in_one_call(query, key, value, scale)
        output: Tensor = checkpoint(self.in_one_call, query, key, value, scale, use_reentrant=False)
        return output

    def in_one_call(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Flash attention, with each segment as one sequence. It aligns the causal mask to the last key."""
        gather, query_ends, key_ends = self._indices
        key, value = (each[0].transpose(0, 1).index_select(0, gather) for each in (key, value))
        sizes = query_ends, key_ends, max(self._lengths), max(self._key_lengths)
        query = query[0].transpose(0, 1).contiguous()
        output: Any = varlen_attn(query, key, value, *sizes, scale=scale, window_size=(-1, 0), **_GROUPED_HEADS)
        attended: Tensor = output.transpose(0, 1)[None]
        return attended

    def _by_segment(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        queries, keys, values = (each.split(self._lengths, dim=2) for each in (query, key, value))
        outputs = [
            scaled_dot_product_attention(
                segment,
                torch.cat([keys[index] for index in visible], dim=2),
                torch.cat([values[index] for index in visible], dim=2),
                attn_mask=mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=True,
            )
            for segment, visible, mask in zip(queries, self._visible, self._masks, strict=True)
        ]
        return torch.cat(outputs, dim=2)

    @cached_property
    def _masks(self) -> list[Tensor | None]:
        return [
            torch.ones(own, seen, dtype=torch.bool, device=self._device).tril(seen - own) if seen > own else None
            for own, seen in zip(self._lengths, self._key_lengths, strict=True)
        ]

    @cached_property
    def _indices(self) -> tuple[Tensor, Tensor, Tensor]:
        query_ends, key_ends = np.cumsum([0, *self._lengths]), np.cumsum([0, *self._key_lengths])
        spans = [np.arange(query_ends[index], query_ends[index + 1]) for visible in self._visible for index in visible]
        return (
            torch.as_tensor(np.concatenate(spans), device=self._device),
            torch.as_tensor(query_ends, dtype=torch.int32, device=self._device),
            torch.as_tensor(key_ends, dtype=torch.int32, device=self._device),
        )


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    output = layout.attend(module.layer_idx, query, key, value, options.get("scaling"))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(_attention))

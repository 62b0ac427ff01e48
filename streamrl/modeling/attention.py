"""Attention over packed tokens, plugged into stock transformers models."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from streamrl.modeling.tree import Tokens, TokenTree

IMPLEMENTATION = "streamrl_packed"


class Layout(Protocol):
    """Decides which tokens see which. Tensors are [1, heads, tokens, head_dim]."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


class TreeLayout:
    """One attention call a segment, so that no mask over the whole tree ever exists."""

    def __init__(self, tree: TokenTree) -> None:
        self._lengths = [segment.length for segment in tree.segments]
        self._visible = [(*segment.ancestors, index) for index, segment in enumerate(tree.segments)]
        self._masks = [
            causal_lower_right(length, sum(self._lengths[index] for index in visible))
            for length, visible in zip(self._lengths, self._visible, strict=True)
        ]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Under autocast the rotary embedding leaves queries and keys in fp32.
        queries, keys, values = (each.to(value.dtype).split(self._lengths, dim=2) for each in (query, key, value))
        outputs = [
            scaled_dot_product_attention(
                segment,
                torch.cat([keys[index] for index in visible], dim=2),
                torch.cat([values[index] for index in visible], dim=2),
                attn_mask=mask,
                scale=scale,
                enable_gqa=True,
            )
            for segment, visible, mask in zip(queries, self._visible, self._masks, strict=True)
        ]
        return torch.cat(outputs, dim=2)


def hidden_states(model: PreTrainedModel, tokens: Tokens, positions: Tokens, layout: Layout) -> Tensor:
    """The last layer's output, [tokens, hidden]."""
    output = model.base_model(
        input_ids=torch.as_tensor(tokens, device=model.device)[None],
        position_ids=torch.as_tensor(positions, device=model.device)[None],
        use_cache=False,
        layout=layout,
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def tree_states(model: PreTrainedModel, tree: TokenTree, wanted: Tokens, layout: Layout | None = None) -> Tensor:
    """The last layer's output at the packed indices in `wanted`, [wanted, hidden]."""
    hidden = hidden_states(model, tree.tokens, tree.positions, layout or TreeLayout(tree))
    return hidden.index_select(0, torch.as_tensor(wanted, device=model.device))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    output = layout.attend(module.layer_idx, query, key, value, options.get("scaling"))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)

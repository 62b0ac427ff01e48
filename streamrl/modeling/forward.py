"""Running a model over a token tree. One that cannot be packed runs each sequence whole, with the same result."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from streamrl.modeling.attention import IMPLEMENTATION, Layout, TreeLayout
from streamrl.modeling.tree import Tokens, TokenTree, build_tree, split_by_budget

# Enough for a full-size group's answers and criteria, and little memory without gradients.
INFERENCE_TOKENS = 16384


def is_packed(model: PreTrainedModel) -> bool:
    return bool(model.config._attn_implementation == IMPLEMENTATION)


def output_logits(model: PreTrainedModel, states: Tensor) -> Tensor:
    """From `tree_states`."""
    return _scaled(model, model.get_output_embeddings()(states)) if is_packed(model) else states


def _scaled(model: PreTrainedModel, logits: Tensor) -> Tensor:
    """Granite and Cohere scale their logits after the output head, and Gemma caps them."""
    config = model.config.get_text_config()
    if (scale := (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)) != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits


def tree_states(model: PreTrainedModel, tree: TokenTree, wanted: Tokens, layout: Layout | None = None) -> Tensor:
    """The output head's input at the packed indices in `wanted`."""
    if not is_packed(model):
        return _stock_logits(model, tree, wanted)
    hidden = hidden_states(model, tree.tokens, tree.positions, layout or TreeLayout(tree, model.device))
    return hidden.index_select(0, torch.as_tensor(wanted, device=model.device))


def hidden_states(model: PreTrainedModel, tokens: Tokens, positions: Tokens, layout: Layout) -> Tensor:
    """A packed model's last layer, [tokens, hidden]."""
    output = model.base_model(
        input_ids=torch.as_tensor(tokens, device=model.device)[None],
        position_ids=torch.as_tensor(positions, device=model.device)[None],
        use_cache=False,
        layout=layout,
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


@torch.no_grad()
def next_token_odds(model: PreTrainedModel, prompts: Sequence[Sequence[int]], tokens: list[int]) -> list[list[float]]:
    """After each prompt, the probabilities of `tokens`, out of the whole vocabulary."""
    odds = []
    for part in split_by_budget(prompts, INFERENCE_TOKENS if is_packed(model) else 1):
        tree = build_tree(prompts[part])
        states = tree_states(model, tree, np.array([path[-1] for path in tree.paths]))
        logits = output_logits(model, states).float()
        if is_packed(model) and (head := model.get_output_embeddings()).bias is None:
            # bf16 rounds a large logit to a quarter, which would tie answers that the judge can tell apart.
            logits[:, tokens] = _scaled(model, states.float() @ head.weight[tokens].float().T)
        odds += logits.softmax(-1)[:, tokens].tolist()
    return odds


def _stock_logits(model: PreTrainedModel, tree: TokenTree, wanted: Tokens) -> Tensor:
    # Padding on the right comes after every real token, so a causal model needs no mask for it.
    batch = pad_sequence([torch.as_tensor(tree.tokens[path]) for path in tree.paths], batch_first=True)
    row_of = np.empty_like(tree.tokens)
    for row, path in enumerate(tree.paths):
        row_of[path] = row
    positions = tree.positions[wanted]
    kept = batch.shape[1] - int(positions.min())
    logits = model(batch.to(model.device), use_cache=False, logits_to_keep=kept).logits[:, -kept:]
    indices = row_of[wanted] * kept + positions - positions.min()
    selected: Tensor = logits.flatten(0, 1).index_select(0, torch.as_tensor(indices, device=model.device))
    return selected

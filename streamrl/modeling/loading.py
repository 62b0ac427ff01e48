"""Loading a model for packed attention."""

from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from streamrl.errors import FatalError, first_line
from streamrl.hub import model_folder
from streamrl.modeling.attention import IMPLEMENTATION, tree_states
from streamrl.modeling.tree import build_tree


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """The model is in eval mode, and stays there: dropout would make every ratio noise."""
    folder = model_folder(name, weights=True)
    disable_progress_bar()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot load {name} as a language model: {first_line(error)}") from None
    model: PreTrainedModel = loaded[0].to(device).eval()
    if missing := loaded[1]["missing_keys"]:
        raise FatalError(f"{name} has no weights for {min(missing)}")
    if not _switch_to_packed_attention(model):
        raise FatalError(
            f"{name} is not supported: it needs sliding windows, recurrent layers or scaled logits, "
            "and only plain causal attention can be packed"
        )
    return model


@torch.no_grad()
def _switch_to_packed_attention(model: PreTrainedModel) -> bool:
    """Returns whether the packed model computes what the stock one does."""
    config = model.config
    layers = getattr(config, "layer_types", None)
    if set(layers) != {"full_attention"} if layers else getattr(config, "sliding_window", None):
        return False
    sequences = [[11, 12, 13, 14, 15], [11, 12, 23, 24, 25]]
    expected = model(torch.tensor(sequences, device=model.device), use_cache=False).logits.flatten(0, 1).float()
    model.set_attn_implementation(IMPLEMENTATION)
    tree = build_tree(sequences)
    try:
        packed = model.get_output_embeddings()(tree_states(model, tree, np.concatenate(tree.paths))).float()
    except TypeError:  # The model does not pass the layout down to its attention.
        return False
    tolerance = 0.1 if model.dtype is torch.bfloat16 else 1e-3
    return bool((packed - expected).norm() <= tolerance * expected.norm())

"""Loading a model, packed wherever that changes nothing."""

from typing import Any

import numpy as np
import structlog
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from streamrl.errors import FatalError, first_line
from streamrl.hub import model_folder
from streamrl.modeling.attention import IMPLEMENTATION
from streamrl.modeling.devices import Device
from streamrl.modeling.forward import output_head, tree_states
from streamrl.modeling.tree import build_tree

log = structlog.get_logger()


def load_model(name: str, device: Device, dtype: torch.dtype) -> PreTrainedModel:
    folder = model_folder(name, weights=True)
    disable_progress_bar()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot load {name} as a language model: {first_line(error)}") from None
    if missing := loaded[1]["missing_keys"]:
        raise FatalError(f"{name} has no weights for {min(missing)}")
    return prepare_model(loaded[0], device)


def prepare_model(model: Any, device: Device) -> PreTrainedModel:
    """The model is put in eval mode, and stays there: dropout would make every ratio noise."""
    prepared: PreTrainedModel = model.to(device.torch).eval()
    stock = prepared.config._attn_implementation
    with torch.no_grad(), device.autocast():
        packs = _packs_exactly(prepared, tolerance=1e-3 if device.dtype is torch.float32 else 0.1)
    if not packs:
        log.warning("this model cannot share tokens between sequences, and will be slower", model=model.name_or_path)
        prepared.set_attn_implementation(stock)
    return prepared


def _packs_exactly(model: PreTrainedModel, tolerance: float) -> bool:
    config = model.config
    layers = getattr(config, "layer_types", None)
    # A short test cannot show a window or a cap on attention scores.
    windowed = set(layers) != {"full_attention"} if layers else getattr(config, "sliding_window", None)
    if windowed or getattr(config, "attn_logit_softcapping", None) or not model.is_backend_compatible():
        return False
    sequences = [[11, 12, 13, 14, 15], [11, 12, 23, 24, 25]]
    expected = model(torch.tensor(sequences, device=model.device), use_cache=False).logits.flatten(0, 1).float()
    model.set_attn_implementation(IMPLEMENTATION)
    tree = build_tree(sequences)
    packed = output_head(model)(tree_states(model, tree, np.concatenate(tree.paths))).float()
    return bool((packed - expected).norm() <= tolerance * expected.norm())

"""Loading a model, packed wherever that changes nothing."""

from typing import Any

import numpy as np
import structlog
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from streamrl.errors import FatalError, first_line
from streamrl.hub import WEIGHT_FILES, model_folder
from streamrl.modeling.attention import IMPLEMENTATION
from streamrl.modeling.devices import Device
from streamrl.modeling.forward import output_logits, tree_states
from streamrl.modeling.tree import build_tree

log = structlog.get_logger()


def load_model(name: str, device: Device, dtype: torch.dtype) -> PreTrainedModel:
    return prepare_model(read_model(name, dtype), device)


def read_model(name: str, dtype: torch.dtype, *, mapped: bool = True) -> PreTrainedModel:
    """A mapped file stays in memory until its last tensor goes, so weights that will be converted are read instead."""
    folder = model_folder(name, weights=True)
    disable_progress_bar()
    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True, "trust_remote_code": False}
    try:
        if mapped:
            loaded: Any = AutoModelForCausalLM.from_pretrained(folder, **options)
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with torch.device("meta"):
                empty = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
            files = (load_file(file, backend="pread") for pattern in WEIGHT_FILES for file in folder.glob(pattern))
            weights = {key: tensor for file in files for key, tensor in file.items()}
            loaded = type(empty).from_pretrained(None, config=empty.config, state_dict=weights, **options)
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot load {name} as a language model: {first_line(error)}") from None
    if missing := loaded[1]["missing_keys"]:
        raise FatalError(f"{name} has no weights for {min(missing)}")
    model: PreTrainedModel = loaded[0]
    return model


def prepare_model(model: Any, device: Device, *, exact: bool = True) -> PreTrainedModel:
    """The model is put in eval mode, and stays there: dropout would make every ratio noise.

    Quantised weights are not `exact`.
    """
    prepared: PreTrainedModel = model.to(device.torch).eval()
    stock = prepared.config._attn_implementation
    with torch.no_grad(), device.autocast():
        packs = _packs_exactly(prepared, tolerance=1e-3 if exact and device.dtype is torch.float32 else 0.1)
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
    packed = output_logits(model, tree_states(model, tree, np.concatenate(tree.paths))).float()
    return bool((packed - expected).norm() <= tolerance * expected.norm())

"""A model's weights as a standard model folder."""

import copy
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from streamrl.errors import FatalError
from streamrl.hub import DESCRIPTION_FILES
from streamrl.run_folder import HEAD_FILE, WEIGHTS_FILE

NamedWeights = dict[str, Tensor]


def named_weights(model: nn.Module) -> NamedWeights:
    """Each stored tensor once: a tied output head goes by its embedding's name."""
    owners = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {name: tensor for name, tensor in model.state_dict().items() if name in owners}


def weights_digest(model: nn.Module) -> str:
    """From a spread of each tensor's values, which any further training changes."""
    hashed = hashlib.sha256()
    for _, tensor in sorted(named_weights(model).items()):
        hashed.update(tensor.flatten()[:: tensor.numel() // 4096 + 1].float().cpu().numpy().tobytes())
    return hashed.hexdigest()


def cast_weights(weights: NamedWeights, dtype: torch.dtype) -> NamedWeights:
    return {name: each.to(dtype) if each.is_floating_point() else each for name, each in weights.items()}


def skeleton(model: PreTrainedModel) -> PreTrainedModel:
    """A copy whose parameters take no memory, to be called with weights of the caller's."""
    hollow: dict[int, Any] = {id(each): nn.Parameter(each.to("meta")) for each in model.parameters()}
    return copy.deepcopy(model, hollow)


def write_model(folder: Path, weights: NamedWeights, base: Path, **settings: object) -> None:
    """The base model's own config and tokenizer files are copied, since regenerating them can lose a stop token."""
    for pattern in DESCRIPTION_FILES:
        for file in base.glob(pattern):
            if not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)
    config = json.loads((base / "config.json").read_bytes()) | settings
    # transformers loads in the dtype named here, and a narrower one would round the training away.
    config.pop("torch_dtype", None)
    config["dtype"] = str(next(iter(weights.values())).dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def write_head(folder: Path, weights: NamedWeights, model: PreTrainedModel) -> None:
    """Write out a tied output head, for a server that holds it apart from the embedding."""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    head, embedding = names[model.get_output_embeddings()], names[model.get_input_embeddings()]
    if head not in weights:
        save_file({head: weights[embedding]}, folder / HEAD_FILE, metadata={"format": "pt"})


def write_untied(folder: Path, base: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto", trust_remote_code=False)
    weights = named_weights(model)
    write_model(folder, weights, base, tie_word_embeddings=False)
    write_head(folder, weights, model)


@torch.no_grad()
def read_weights(model: nn.Module, folder: Path) -> None:
    stored, targets = load_file(folder / WEIGHTS_FILE), named_weights(model)
    if different := stored.keys() ^ targets.keys():
        raise FatalError(f"the weights in {folder} are not this model's: they differ in {min(different)}")
    for name, target in targets.items():
        target.copy_(stored[name])

"""A model's weights as a standard model folder."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from streamrl.errors import FatalError
from streamrl.hub import DESCRIPTION_FILES

WEIGHTS_FILE = "model.safetensors"

NamedWeights = dict[str, Tensor]


def named_weights(model: nn.Module) -> NamedWeights:
    """Each stored tensor once: a tied output head goes by its embedding's name."""
    owners = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {name: tensor for name, tensor in model.state_dict().items() if name in owners}


def write_model(folder: Path, weights: NamedWeights, base: Path) -> None:
    """The base model's own config and tokenizer files are copied, since regenerating them can lose a stop token."""
    for pattern in DESCRIPTION_FILES:
        for file in base.glob(pattern):
            if not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)
    config = json.loads((base / "config.json").read_bytes())
    # transformers loads in the dtype named here, and a narrower one would round the training away.
    config.pop("torch_dtype", None)
    config["dtype"] = str(next(iter(weights.values())).dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})


@torch.no_grad()
def read_weights(model: nn.Module, folder: Path) -> None:
    stored, targets = load_file(folder / WEIGHTS_FILE), named_weights(model)
    if different := stored.keys() ^ targets.keys():
        raise FatalError(f"the weights in {folder} are not this model's: they differ in {min(different)}")
    for name, target in targets.items():
        target.copy_(stored[name])

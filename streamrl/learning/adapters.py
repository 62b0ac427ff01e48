"""LoRA. Adapters are merged into each published version, so every engine loads them as it loads any weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from streamrl.config import Config
from streamrl.learning.ranks import whole

ADAPTER = "default"


class Adapters:
    def __init__(self, model: PreTrainedModel, config: Config) -> None:
        # Every rank, and every replay from the start, must draw the same first adapters.
        torch.manual_seed(config.run.seed)
        settings = LoraConfig(r=config.train.lora_rank, lora_alpha=config.train.lora_alpha, target_modules="all-linear")
        inject_adapter_in_model(settings, model, ADAPTER)
        model.eval()
        self._layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Leaves the base model, which is the KL term's reference."""
        self._scale(0)
        try:
            yield
        finally:
            self._scale(1)

    def merged(self, name: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        """One of the model's tensors as the base model names it, with its adapter added. None for an adapter's own."""
        if ".lora_" in name:
            return None
        owner, wrapped, kind = name.partition(".base_layer.")
        if not wrapped:
            return name, tensor
        if kind == "weight":
            layer = self._layers[owner]
            delta = whole(_weight(layer.lora_B)) @ whole(_weight(layer.lora_A)) * layer.scaling[ADAPTER]
            tensor = tensor + (delta.T if getattr(layer, "fan_in_fan_out", False) else delta)
        return f"{owner}.{kind}", tensor

    def _scale(self, factor: float) -> None:
        for layer in self._layers.values():
            layer.set_scale(ADAPTER, factor)


def _weight(matrices: nn.ModuleDict) -> Tensor:
    return matrices.get_parameter(f"{ADAPTER}.weight")

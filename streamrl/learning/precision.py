"""A model that computes in bf16 is trained through fp32 master weights, since bf16 would round small updates away."""

from functools import partial

import torch
from torch import Tensor, nn


def narrow(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, this leaves buffers alone: rounded rotary frequencies would misplace distant tokens."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


class Masters:
    """Narrows an fp32 model to `dtype`, and keeps the weights that it trains, and their gradients, in fp32."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._narrowed = {name: each for name, each in self.weights.items() if each.dtype is not dtype}
        if self._narrowed:
            self.weights |= {name: nn.Parameter(each.detach()) for name, each in self._narrowed.items()}
            narrow(model, dtype)
        for name, each in self._narrowed.items():
            each.register_post_accumulate_grad_hook(partial(_move_gradient, self.weights[name]))

    @torch.no_grad()
    def update_model(self) -> None:
        for name, each in self._narrowed.items():
            each.copy_(self.weights[name])


def _move_gradient(master: Tensor, narrowed: Tensor) -> None:
    assert narrowed.grad is not None
    master.grad = narrowed.grad.float() if master.grad is None else master.grad.add_(narrowed.grad)
    narrowed.grad = None

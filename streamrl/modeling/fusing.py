"""Fusing a model's elementwise work with torch.compile. Attention stays outside, so a tree's shape never matters."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

# Each function needs a graph for each mix of dtype, rank and gradient mode. None depends on a length.
GRAPHS_A_FUNCTION = 32


def fused(function: F, backend: Any = "inductor") -> F:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, GRAPHS_A_FUNCTION)
    return cast(F, torch.compile(function, dynamic=True, backend=backend))


def fuse_layers(model: nn.Module, backend: Any = "inductor") -> None:
    for module in model.modules():
        if type(module).__name__.endswith(("RMSNorm", "MLP")):
            module.forward = fused(module.forward, backend)

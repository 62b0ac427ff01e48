"""Fusing a model's elementwise work with torch.compile. Attention stays outside, so a tree's shape never matters."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from streamrl.modeling.forward import is_packed

F = TypeVar("F", bound=Callable[..., Any])

# Each function needs a graph for each mix of dtype, rank and gradient mode. None depends on a length.
GRAPHS_A_FUNCTION = 32


def fused(function: F, backend: Any = "inductor") -> F:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, GRAPHS_A_FUNCTION)
    torch._dynamo.config.specialize_float = True
    return cast(F, torch.compile(function, dynamic=True, backend=backend))


def fuse_layers(model: PreTrainedModel, backend: Any = "inductor") -> None:
    """A packed model's dense layers are compiled whole. Of any other layer, only the parts that no data can steer."""
    modules: list[nn.Module] = [model]
    while modules:
        module = modules.pop()
        if _is_a(module, "RMSNorm", "MLP") or (is_packed(model) and _is_a(getattr(module, "mlp", None), "MLP")):
            module.forward = fused(module.forward, backend)
        else:
            modules += module.children()


def _is_a(module: object, *kinds: str) -> bool:
    return type(module).__name__.endswith(kinds)

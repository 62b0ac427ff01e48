"""Fusing a model's elementwise work with torch.compile. Attention stays outside, so a tree's shape never matters."""

import inspect
from collections.abc import Callable
from types import MethodType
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
    # While one GPU's thread compiles, torch takes every thread to be tracing. The others then run uncompiled.
    torch._dynamo.config.error_on_nested_fx_trace = False
    return cast(F, torch.compile(function, dynamic=True, backend=backend))


def fuse_layers(model: PreTrainedModel, backend: Any = "inductor") -> None:
    """A packed model's dense layers are compiled whole. Of any other layer, only the parts that no data can steer."""
    modules: list[nn.Module] = [model]
    while modules:
        module = modules.pop()
        if _is_a(module, "RMSNorm", "MLP") or (is_packed(model) and _is_a(getattr(module, "mlp", None), "MLP")):
            _unwrap_attention(module)
            module.forward = fused(module.forward, backend)
        else:
            modules += module.children()


def _unwrap_attention(layer: nn.Module) -> None:
    """Once compiled, the wrapper for hub kernels keeps its state in a global, for which two GPUs' threads race."""
    for module in layer.children():
        if _is_a(module, "Attention"):
            module.forward = MethodType(inspect.unwrap(type(module).forward), module)


def _is_a(module: object, *kinds: str) -> bool:
    return type(module).__name__.endswith(kinds)

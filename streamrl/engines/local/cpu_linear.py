"""Faster linear layers for inference on a CPU, through the oneDNN kernels that ship with torch."""

import math
from functools import cache, partial, reduce

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

FEW_ROWS = 128
# AVX2 adds two products in 16 bits, which overflows unless the weights leave one bit free.
WEIGHT_LEVELS, INPUT_LEVELS = 63, 127
INPUT_ZERO = 128
ROTATED_CHANNELS = 64


def speed_up_few_rows(model: nn.Module) -> None:
    """In fp32, `weight @ rows.T` is about 1.5 times as fast as `rows @ weight.T` for the rows of a decoding step."""
    for module in model.modules():
        if type(module) is nn.Linear and module.bias is None and module.weight.dtype is torch.float32:
            module.forward = partial(_transposed_linear, module.weight)


def _transposed_linear(weight: Tensor, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > FEW_ROWS:
        return nn.functional.linear(inputs, weight)
    return (weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)


class PackedLinear(nn.Module):
    """bf16 weights in oneDNN's own layout, which it would otherwise rebuild for every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach()), linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self.bias, "none", [], "")
        return outputs


class Int8Linear(nn.Module):
    """int8 weights with a scale for each output, and int8 inputs with a scale for each token."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = _rotated(linear.weight.detach().float())
        self._scales = _peaks(weight)[:, 0] / WEIGHT_LEVELS
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        levels = weight.div_(self._scales[:, None]).round_().to(torch.int8)
        self._weight = torch.ops.onednn.qlinear_prepack(levels, None)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = _rotated(inputs.reshape(-1, inputs.shape[-1]))
        scales = _peaks(rows) / INPUT_LEVELS
        levels = rows.div_(scales).add_(INPUT_ZERO + 0.5).to(torch.uint8)
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels,
            1.0,
            INPUT_ZERO,
            self._weight,
            self._scales,
            self._zeros,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        outputs = outputs.mul_(scales).view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias


def _rotated(rows: Tensor) -> Tensor:
    """Spreads outliers over their neighbours, as in QuaRot. Rotating inputs and weights alike keeps their product."""
    size = math.gcd(rows.shape[1], ROTATED_CHANNELS)
    return (rows.reshape(-1, size) @ _hadamard(size)).view(rows.shape)


@cache
def _hadamard(size: int) -> Tensor:
    factors = [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (size.bit_length() - 1)
    return reduce(torch.kron, factors, torch.ones(1, 1)) / math.sqrt(size)


def _peaks(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-12)


def replace_linears(model: PreTrainedModel, kind: type[PackedLinear | Int8Linear]) -> None:
    """For a model whose weights never change. Each original is freed before the next is converted."""
    # Other kinds of block, such as Mamba's, read their layers' weights directly.
    for block in [each for each in model.modules() if type(each).__name__.endswith(("Attention", "MLP"))]:
        for name in [name for name, child in block.named_children() if type(child) is nn.Linear]:
            setattr(block, name, kind(getattr(block, name)))

"""The precision in which a local model computes. Trained weights are kept in fp32 whatever it is."""

import json
import platform

import torch

from streamrl.hub import model_folder

# In a narrower model, matrix products take too little of the time to pay for the conversions.
BF16_WIDTH = 512
# A narrower model loses more to rounding, and fits in memory without it.
INT8_WIDTH = 2048


def compute_dtype(model: str, device: torch.device) -> torch.dtype:
    """bf16 wherever it is faster, and otherwise fp32."""
    faster = device.type == "cuda" or (cpu_has_bf16() and _width(model) >= BF16_WIDTH)
    return torch.bfloat16 if faster else torch.float32


def judges_in_int8(model: str, device: torch.device) -> bool:
    """Whether a judge, tutor or writer takes int8 in the place of fp32."""
    on_x86 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT"
    return on_x86 and compute_dtype(model, device) is torch.float32 and _width(model) >= INT8_WIDTH


def cpu_has_bf16() -> bool:
    # oneDNN also emulates bf16, slowly, and ONEDNN_MAX_CPU_ISA can forbid what the CPU has.
    features = torch.cpu.get_capabilities()
    native = features.get("avx512_bf16") or features.get("amx_bf16")
    return bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _width(model: str) -> int:
    config = json.loads((model_folder(model, weights=False) / "config.json").read_bytes())
    return int(config.get("text_config", config).get("hidden_size", 0))

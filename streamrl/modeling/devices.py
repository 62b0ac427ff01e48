"""Choosing a device, and running work on it without blocking the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import ParamSpec, TypeVar

import torch

from streamrl.errors import FatalError
from streamrl.modeling.precision import compute_dtype

P = ParamSpec("P")
T = TypeVar("T")


class Device:
    """All of a process's work on one device takes turns on one thread, since torch fills the device by itself."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.torch = device
        self.dtype = dtype
        """What the model on it computes in."""

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.get_running_loop().run_in_executor(_thread(self.torch), partial(work, *args, **kwargs))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.torch.type, torch.bfloat16, enabled=self.dtype is torch.bfloat16)


@cache
def _thread(device: torch.device) -> ThreadPoolExecutor:
    # Kernels and collectives go to the thread's current GPU.
    choose_gpu = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    return ThreadPoolExecutor(1, str(device), choose_gpu)


def open_device(name: str, model: str) -> Device:
    device = _find(name)
    return Device(device, compute_dtype(model, device))


def _find(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= gpus:
        raise FatalError(f"there is no device {name}: torch sees {gpus} GPUs")
    # cuDNN's attention plans anew for each length, and here no two lengths are alike.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(f"cuda:{index}")

"""Choosing a device, and running work on it without blocking the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import ParamSpec, TypeVar

import torch

from streamrl.errors import FatalError

P = ParamSpec("P")
T = TypeVar("T")


class Device:
    """All of a process's work on one device takes turns on one thread, since torch fills the device by itself."""

    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)
        self.dtype = torch.bfloat16 if self.torch.type == "cuda" else torch.float32
        # Kernels and collectives go to the thread's current GPU.
        choose_gpu = partial(torch.cuda.set_device, self.torch) if self.torch.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, name, choose_gpu)

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, partial(work, *args, **kwargs))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.torch.type, torch.bfloat16, enabled=self.dtype is torch.bfloat16)


_shared_device = cache(Device)


def open_device(name: str) -> Device:
    gpus = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not gpus):
        return _shared_device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= gpus:
        raise FatalError(f"there is no device {name}: torch sees {gpus} GPUs")
    # cuDNN's attention plans anew for each length, and here no two lengths are alike.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return _shared_device(f"cuda:{index}")

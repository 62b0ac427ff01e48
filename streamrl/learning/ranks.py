"""The learner's processes under torchrun. On its own, a learner is a single rank and none of this does anything."""

import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from streamrl.modeling.devices import Device, open_device


class Ranks:
    def __init__(self, device: Device, rank: int = 0, count: int = 1) -> None:
        self.device, self.rank, self.count = device, rank, count
        if count > 1:
            on_gpu = device.torch.type == "cuda"
            if on_gpu:
                torch.cuda.set_device(device.torch)
            dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(minutes=30))
            self._mesh = init_device_mesh(device.torch.type, (count,))
            # Waiting for a batch is the leader's business, and it has the run's stall deadline for that.
            self._patient = dist.new_group(backend="gloo", timeout=timedelta(days=365))

    def shard(self, root: nn.Module) -> None:
        if self.count > 1:
            precision = MixedPrecisionPolicy(param_dtype=self.device.dtype, reduce_dtype=torch.float32)
            layers = [module for module in root.modules() if isinstance(module, GradientCheckpointingLayer)]
            for module in (*layers, root):
                fully_shard(module, mesh=self._mesh, mp_policy=precision, reshard_after_forward=True)

    def total(self, values: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def broadcast(self, message: bytes = b"") -> bytes:
        """Rank 0's message. Plain bytes, since torch's object collectives would unpickle."""
        if self.count == 1:
            return message
        size = torch.tensor(len(message))
        dist.broadcast(size, 0, self._patient)
        buffer = bytearray(message or int(size))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, self._patient)
        return bytes(buffer)

    def wait_for_all(self) -> None:
        if self.count > 1:
            dist.barrier(self._patient)

    def own_part(self, full: Tensor, like: Tensor) -> Tensor:
        """`full`, sharded as `like` is."""
        if not isinstance(like, DTensor):
            return full
        rows = -(-len(full) // self.count)
        part = full[self.rank * rows : (self.rank + 1) * rows].to(like.device, copy=True)
        return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


@cache
def join_ranks(devices: str, model: str) -> Ranks:
    """`devices` is `train.device`, which lists one for each rank on this machine, or leaves the choice to torchrun."""
    local, names = int(os.environ.get("LOCAL_RANK", 0)), devices.split(",")
    name = names[local % len(names)]
    if name in ("auto", "cuda") and torch.cuda.is_available():
        name = f"cuda:{local}"
    return Ranks(open_device(name, model), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))


def whole(tensor: Any) -> Tensor:
    """Gathers a sharded tensor, which every rank must then ask for."""
    gathered: Tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return gathered


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor

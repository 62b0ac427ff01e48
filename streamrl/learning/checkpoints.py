"""Checkpoints: each rank writes its own rows of the trained weights and their moments, and any number can read them."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from streamrl.errors import FatalError
from streamrl.learning.ranks import Ranks, local_part

MOMENTS = ("exp_avg", "exp_avg_sq")


def save_checkpoint(
    folder: Path, trained: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    tensors: dict[str, Tensor] = {}
    for name, parameter in trained.items():
        state = {"weight": parameter.detach(), **optimizer.state.get(parameter, {})}
        tensors |= {f"{kind}/{name}": local_part(tensor).contiguous() for kind, tensor in state.items()}
    save_file(tensors, folder / _file_name(ranks.rank, ranks.count))
    ranks.wait_for_all()


@torch.no_grad()
def load_checkpoint(
    folder: Path, trained: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, ranks: Ranks
) -> None:
    files = sorted(folder.glob("rank*.safetensors"))
    if not files or [file.name for file in files] != [_file_name(rank, len(files)) for rank in range(len(files))]:
        raise FatalError(f"the checkpoint {folder} is missing, or part of it is; every worker needs the same run.dir")
    with ExitStack() as stack:
        shards = [stack.enter_context(safe_open(file, "pt")) for file in files]
        stored = set(shards[0].keys())

        def read(key: str, like: Tensor) -> Tensor:
            return ranks.own_part(torch.cat([shard.get_tensor(key) for shard in shards]).to(like.device), like)

        for name, parameter in trained.items():
            parameter.copy_(read(f"weight/{name}", parameter))
            if f"step/{name}" in stored:
                step = shards[0].get_tensor(f"step/{name}").to(parameter.device, copy=True)
                optimizer.state[parameter] = {"step": step} | {
                    kind: read(f"{kind}/{name}", parameter) for kind in MOMENTS
                }


def _file_name(rank: int, count: int) -> str:
    return f"rank{rank:04d}-of-{count:04d}.safetensors"

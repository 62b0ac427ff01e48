"""Turning the trainer's weights into a version that engines can load, and prove that they have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from streamrl.config import ModelConfig
from streamrl.hub import model_folder
from streamrl.learning.trainer import Trainer
from streamrl.modeling.attention import TreeLayout
from streamrl.modeling.forward import is_packed
from streamrl.modeling.tree import build_tree
from streamrl.modeling.weights import NamedWeights, cast_weights, write_head, write_model
from streamrl.probes import PROBE_FILE, PROBE_TEXT, Probe, distance
from streamrl.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Snapshot:
    weights: NamedWeights
    probe: Probe | None


class _InFp32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [each.float() if torch.is_tensor(each) and each.dtype is torch.bfloat16 else each for each in args]
        return func(*args, **kwargs or {})


class Publisher:
    """`snapshot` needs the trainer to stand still; `write` can run beside the next step."""

    def __init__(self, trainer: Trainer, policy: ModelConfig) -> None:
        self._trainer, self._model, self._device = trainer, trainer.skeleton, trainer.device
        self._bf16_noise: float | None = None
        self._policy = policy
        self._probe_ids = load_tokenizer(policy.model).encode(PROBE_TEXT)

    def snapshot(self, version: int) -> Snapshot:
        weights, probe = self._trainer.serving_weights(), None
        # The local engine copies each tensor by name into this same model class, which leaves nothing to prove.
        if self._policy.engine != "local":
            logprobs, fp32 = self._logprobs(weights), self._device.dtype is torch.float32
            if self._bf16_noise is None:
                self._bf16_noise = distance(logprobs, self._in_the_other_precision(weights, fp32))
            probe = Probe(version, self._probe_ids, logprobs, fp32, self._bf16_noise)
        return Snapshot({name: tensor.cpu() for name, tensor in weights.items()}, probe)

    def write(self, snapshot: Snapshot, folder: Path, previous: Path | None) -> None:
        write_model(folder, snapshot.weights, model_folder(self._policy.model, weights=False))
        if self._policy.engine == "vllm":
            write_head(folder, snapshot.weights, self._model)
        if probe := snapshot.probe:
            (probe.after(Probe.read(previous)) if previous and (previous / PROBE_FILE).exists() else probe).write(
                folder
            )

    def _in_the_other_precision(self, weights: NamedWeights, fp32: bool) -> list[float]:
        if fp32:
            return self._logprobs(cast_weights(weights, torch.bfloat16))
        # Each weight is widened as it is used, since a whole fp32 copy of a large model would not fit.
        with _InFp32():
            return self._logprobs(weights)

    @torch.no_grad()
    def _logprobs(self, weights: NamedWeights) -> list[float]:
        tokens = torch.tensor([self._probe_ids], device=self._device.torch)
        layout = TreeLayout(build_tree([self._probe_ids]), self._device.torch)
        options = {"use_cache": False} | ({"layout": layout} if is_packed(self._model) else {})
        logits = functional_call(self._model, weights, (tokens,), options).logits[0, :-1]
        return list(logits.float().log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].tolist())

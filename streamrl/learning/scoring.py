"""The log-probs of a micro-batch's response tokens."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from streamrl.learning.batches import MicroBatch
from streamrl.modeling.devices import Device
from streamrl.modeling.forward import output_logits, tree_states
from streamrl.modeling.fusing import fuse_layers, fused

# The output head runs on this many tokens at a time, since all of their logits would not fit.
HEAD_CHUNK = {"cuda": 8192, "cpu": 1024}


class Scores(NamedTuple):
    """One entry for each response token, at the sampling temperature."""

    logprobs: Tensor
    """Over the full vocabulary."""
    like_sampler: Tensor
    """Renormalised over the ids that the sampler kept, where it reported its own that way."""
    entropy: Tensor
    """Empty unless gradients are on."""


class Scorer(nn.Module):
    """A model with one entry point, which is what sharding needs."""

    def __init__(self, model: PreTrainedModel, temperature: float, device: Device) -> None:
        super().__init__()
        self.model = model
        self._temperature, self._device = temperature, device
        self._recomputing, self._chunk = False, HEAD_CHUNK[device.torch.type]
        self._from_logits = _from_logits
        if device.torch.type == "cuda":
            fuse_layers(model)
            self._from_logits = fused(_from_logits)
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(self._run_layer, layer.forward)

    def forward(self, batch: MicroBatch) -> Scores:
        self._recomputing = batch.oversized and torch.is_grad_enabled()
        with self._device.autocast():
            inputs = tree_states(self.model, batch.tree, batch.predictors), batch.targets, batch.kept
            if len(batch.targets) <= self._chunk:
                return self._score(*inputs)
            chunks = zip(*(each.split(self._chunk) for each in inputs), strict=True)
            scored = [checkpoint(self._score, *chunk, use_reentrant=False) for chunk in chunks]
        return Scores(*map(torch.cat, zip(*scored, strict=True)))

    def _score(self, hidden: Tensor, targets: Tensor, kept: Tensor) -> Scores:
        logits = output_logits(self.model, hidden)
        # Kernels that know the vocabulary's size read it in wide loads.
        torch._dynamo.mark_static(logits, 1)
        logprobs, normaliser, entropy = self._from_logits(logits, targets, self._temperature)
        with torch.no_grad():
            rivals = logits.gather(1, kept.clamp(min=0)).float() / self._temperature - normaliser[:, None]
            kept_mass = rivals.masked_fill(kept < 0, -math.inf).logsumexp(-1).nan_to_num(nan=math.nan, neginf=0.0)
            return Scores(logprobs, logprobs - kept_mass, entropy)

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # transformers' own switch works only in train mode, which would turn dropout on.
        return (
            checkpoint(forward, *args, use_reentrant=False, **kwargs) if self._recomputing else forward(*args, **kwargs)
        )


def _from_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probs, each row's log-normaliser, and the entropies."""
    distribution = (logits.float() / temperature).log_softmax(-1)
    logprobs = -nn.functional.nll_loss(distribution, targets, reduction="none")
    normaliser = (logits.gather(1, targets[:, None])[:, 0].float() / temperature - logprobs).detach()
    frozen = distribution.detach()
    return logprobs, normaliser, -frozen.exp().mul_(frozen).sum(-1) if torch.is_grad_enabled() else frozen.new_empty(0)

"""The GRPO loss. Every tensor has one entry for each trained token, so there is no padding to mask."""

from dataclasses import dataclass

import torch
from torch import Tensor

from streamrl.config import TrainConfig

# Applied before exp: clamping afterwards leaves 0 x inf in the backward pass.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class TokenLosses:
    loss: Tensor
    kl: Tensor
    clipped: Tensor


def grpo_loss(
    current: Tensor, start: Tensor, reference: Tensor, sampler_gap: Tensor, advantages: Tensor, config: TrainConfig
) -> TokenLosses:
    """Takes log-probs under the current weights, those at the start of the step, and the frozen starting model.

    `sampler_gap` is the start-of-step log-prob less the sampler's, both measured the same way.
    """
    ratio = _bounded(current - start).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(1 - config.clip, 1 + config.clip) * advantages
    sampler_weight = _bounded(sampler_gap).exp().clamp(max=config.sampler_weight_cap)

    drift = _bounded(reference - current)
    kl = drift.expm1() - drift

    loss = -sampler_weight * torch.minimum(plain, clipped) + config.kl * kl
    return TokenLosses(loss, kl.detach(), clipped < plain)


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

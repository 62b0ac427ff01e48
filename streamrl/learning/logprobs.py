"""The log-probs of a micro-batch's response tokens."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from streamrl.learning.batches import MicroBatch
from streamrl.modeling.attention import tree_states

# The output head runs on this many tokens at a time, since all of their logits would not fit.
HEAD_CHUNK = 1024


class Scores(NamedTuple):
    """One entry for each response token, at the sampling temperature."""

    logprobs: Tensor
    """Over the full vocabulary."""
    like_sampler: Tensor
    """Renormalised over the ids that the sampler kept, where it reported its own that way."""
    entropy: Tensor
    """Empty unless gradients are on."""


def response_scores(model: PreTrainedModel, batch: MicroBatch, temperature: float) -> Scores:
    score = partial(_score, model.get_output_embeddings(), temperature, torch.is_grad_enabled())
    inputs = tree_states(model, batch.tree, batch.predictors), batch.targets, batch.kept
    if len(batch.targets) <= HEAD_CHUNK:
        return score(*inputs)
    chunks = zip(*(each.split(HEAD_CHUNK) for each in inputs), strict=True)
    return Scores(
        *map(torch.cat, zip(*(checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks), strict=True))
    )


def _score(
    head: nn.Module, temperature: float, training: bool, hidden: Tensor, targets: Tensor, kept: Tensor
) -> Scores:
    distribution = (head(hidden).float() / temperature).log_softmax(-1)
    logprobs = distribution.gather(1, targets[:, None])[:, 0]
    with torch.no_grad():
        entropy = -distribution.exp().mul_(distribution).sum(-1) if training else distribution.new_empty(0)
        kept_mass = distribution.gather(1, kept.clamp(min=0)).masked_fill(kept < 0, -math.inf).logsumexp(-1)
        like_sampler = logprobs - kept_mass.nan_to_num(nan=math.nan, neginf=0.0)
    return Scores(logprobs, like_sampler, entropy)

"""The log-probs of a micro-batch's response tokens."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from streamrl.learning.batches import MicroBatch
from streamrl.modeling.attention import tree_states

# The output head runs on this many tokens at a time, since all of their logits would not fit.
HEAD_CHUNK = 1024


def response_logprobs(model: PreTrainedModel, batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
    """Log-probs over the full vocabulary at `temperature`, and, when gradients are on, the entropies."""
    head = model.get_output_embeddings()
    hidden = tree_states(model, batch.tree, batch.predictors)
    training = torch.is_grad_enabled()
    if len(hidden) <= HEAD_CHUNK:
        return _score(head, hidden, batch.targets, temperature, training)
    chunks = [
        checkpoint(_score, head, states, targets, temperature, training, use_reentrant=False)
        for states, targets in zip(hidden.split(HEAD_CHUNK), batch.targets.split(HEAD_CHUNK), strict=True)
    ]
    logprobs, entropies = zip(*chunks, strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def _score(
    head: nn.Module, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor]:
    distribution = (head(hidden).float() / temperature).log_softmax(-1)
    with torch.no_grad():
        entropies = -distribution.exp().mul_(distribution).sum(-1) if entropy else distribution.new_empty(0)
    return distribution.gather(1, targets[:, None])[:, 0], entropies

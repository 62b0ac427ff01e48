"""Drawing the next token."""

import torch
from torch import Tensor

from streamrl.engines.base import Sampling


def draw(logits: Tensor, sampling: Sampling, uniforms: list[float]) -> tuple[list[int], list[float]]:
    """A token for each row of `logits`, and its log-prob before truncation.

    Each row brings its own random number, so its token does not depend on what else is in the batch.
    """
    logprobs = (logits.float() / sampling.temperature).log_softmax(-1)
    vocabulary = logprobs.shape[-1]
    best, tokens = logprobs.topk(min(sampling.top_k or vocabulary, vocabulary))
    probabilities = best.softmax(-1)
    if sampling.top_p < 1:
        probabilities *= probabilities.cumsum(-1) - probabilities < sampling.top_p
    cumulative = probabilities.cumsum(-1)
    thresholds = torch.tensor(uniforms, device=logits.device)[:, None] * cumulative[:, -1:]
    ranks = (cumulative < thresholds).sum(-1, keepdim=True)
    return tokens.gather(1, ranks)[:, 0].tolist(), best.gather(1, ranks)[:, 0].tolist()

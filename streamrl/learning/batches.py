"""From a step's scored groups to packed micro-batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from streamrl.config import TrainConfig
from streamrl.learning.advantages import advantages
from streamrl.learning.ranks import Ranks
from streamrl.messages import Rollout, ScoredGroup
from streamrl.modeling.tree import build_tree, split_by_budget

MICROBATCH_TOKENS = {"cuda": 8192, "cpu": 1024}
PAPER_ACTIVATIONS = 28 * 2048
# Recomputing keeps little more than each layer's input, so such a pass can hold several budgets.
RECOMPUTED_BUDGETS = 5


@dataclass(frozen=True)
class Branch:
    """One rollout of a group, with its prompt."""

    prompt_ids: list[int]
    rollout: Rollout
    advantage: float

    @cached_property
    def inputs(self) -> list[int]:
        # Nothing is predicted from the last token.
        return self.prompt_ids + self.rollout.token_ids[:-1]


FILLER = Branch([0], Rollout([0], [0.0], 0, False), 0.0)


class MicroBatch:
    """One forward pass. Its tensors have one entry for each response token."""

    def __init__(
        self, branches: Sequence[Branch], device: torch.device, *, oversized: bool = False, counts: bool = True
    ) -> None:
        self.oversized = oversized
        """Too long to keep its activations, so layers are run again in the backward pass."""
        self.counts = counts
        """False for filler, which only keeps a rank in step with the others."""
        self.tree = build_tree([branch.inputs for branch in branches])
        self.predictors = np.concatenate(
            [path[len(branch.prompt_ids) - 1 :] for branch, path in zip(branches, self.tree.paths, strict=True)]
        )
        rollouts = [branch.rollout for branch in branches]
        each_token = np.repeat([each.advantage for each in branches], [len(each.token_ids) for each in rollouts])
        self.targets = torch.as_tensor(np.concatenate([each.token_ids for each in rollouts]), device=device)
        self.sampler_logprobs, self.advantages = (
            torch.as_tensor(values, dtype=torch.float32, device=device)
            for values in (np.concatenate([each.logprobs for each in rollouts]), each_token)
        )
        self.kept = _kept_ids(rollouts, device)
        self.flat = not each_token.any()
        self.version = min(each.version for each in rollouts)


@dataclass(frozen=True)
class MiniBatch:
    """One optimizer update: this rank's passes, and the tokens of all ranks."""

    parts: list[MicroBatch]
    tokens: int


def make_minibatches(
    groups: Sequence[ScoredGroup], config: TrainConfig, ranks: Ranks, *, packed: bool = True, activations: int = 1
) -> list[MiniBatch]:
    device = ranks.device.torch
    budget = config.microbatch_tokens or default_budget(device, activations)
    minibatches = []
    for start in range(0, len(groups), config.minibatch_prompts):
        branches = [
            each for group in groups[start : start + config.minibatch_prompts] for each in _branches(group, config)
        ]
        tokens = sum(len(branch.rollout.token_ids) for branch in branches)
        # Without a KL term, a zero advantage adds nothing but its place in the denominator.
        if branches := [branch for branch in branches if branch.advantage or config.kl]:
            passes = [_passes(share, budget, packed) for share in balance(branches, ranks.count)]
            parts = [MicroBatch(each, device, oversized=len(each[0].inputs) > budget) for each in passes[ranks.rank]]
            filler = [MicroBatch([FILLER], device, counts=False) for _ in range(max(map(len, passes)) - len(parts))]
            minibatches.append(MiniBatch(parts + filler, tokens))
    return minibatches


def default_budget(device: torch.device, activations: int) -> int:
    """`activations` is the model's layers times its width. One that is larger than the paper's gets fewer tokens."""
    return int(MICROBATCH_TOKENS[device.type] * min(1, PAPER_ACTIVATIONS / activations))


def balance(branches: Sequence[Branch], ranks: int) -> list[list[Branch]]:
    """Equal shares of tokens. Neighbours stay together, so that they can share their prompt."""
    siblings = Counter(id(branch.prompt_ids) for branch in branches)
    costs = [len(each.rollout.token_ids) + len(each.prompt_ids) / siblings[id(each.prompt_ids)] for each in branches]
    owners = (np.cumsum(costs) - np.divide(costs, 2)) * ranks // sum(costs)
    return [[branch for branch, owner in zip(branches, owners, strict=True) if owner == rank] for rank in range(ranks)]


def _passes(branches: list[Branch], budget: int, packed: bool) -> list[list[Branch]]:
    if not packed:
        return [[branch] for branch in branches]
    short, long = ([each for each in branches if (len(each.inputs) > budget) == over] for over in (False, True))
    return [
        kind[part]
        for kind, limit in ((short, budget), (long, budget * RECOMPUTED_BUDGETS))
        for part in split_by_budget([each.inputs for each in kind], limit)
    ]


def _kept_ids(rollouts: Sequence[Rollout], device: torch.device) -> torch.Tensor:
    """[tokens, widest], padded with -1. A row of nothing but padding stands for the whole vocabulary."""
    counts = np.concatenate([each.kept.counts if each.kept else [0] * len(each.token_ids) for each in rollouts])
    kept = np.full((len(counts), counts.max()), -1)
    kept[np.arange(counts.max()) < counts[:, None]] = [i for each in rollouts if each.kept for i in each.kept.ids]
    return torch.as_tensor(kept, device=device)


def _branches(scored: ScoredGroup, config: TrainConfig) -> list[Branch]:
    return [
        Branch(scored.group.prompt_ids, rollout, advantage)
        for rollout, advantage in zip(scored.group.rollouts, advantages(scored.rewards, config.std_floor), strict=True)
        if advantage is not None and not (rollout.truncated and config.truncated == "mask")
    ]

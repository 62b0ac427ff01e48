"""From a step's scored groups to packed micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from streamrl.config import TrainConfig
from streamrl.messages import Rollout, ScoredGroup
from streamrl.modeling.tree import build_tree, split_by_budget
from streamrl.rewards import advantages


@dataclass(frozen=True)
class Example:
    prompt_ids: list[int]
    rollout: Rollout
    advantage: float

    @property
    def inputs(self) -> list[int]:
        # Nothing is predicted from the last token.
        return self.prompt_ids + self.rollout.token_ids[:-1]


class MicroBatch:
    """One packed forward pass. Its tensors have one entry for each response token."""

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        self.tree = build_tree([example.inputs for example in examples])
        self.predictors = np.concatenate(
            [path[len(example.prompt_ids) - 1 :] for example, path in zip(examples, self.tree.paths, strict=True)]
        )
        rollouts = [example.rollout for example in examples]
        self.targets = torch.tensor([token for each in rollouts for token in each.token_ids], device=device)
        self.sampler_logprobs = torch.tensor([value for each in rollouts for value in each.logprobs], device=device)
        self.advantages = torch.tensor(
            [example.advantage for example in examples for _ in example.rollout.token_ids], device=device
        )
        self.kept = _kept_ids(rollouts, device)
        self.flat = not any(example.advantage for example in examples)


@dataclass(frozen=True)
class MiniBatch:
    """One optimizer update."""

    parts: list[MicroBatch]
    tokens: int


def make_minibatches(groups: Sequence[ScoredGroup], config: TrainConfig, device: torch.device) -> list[MiniBatch]:
    minibatches = []
    for start in range(0, len(groups), config.minibatch_prompts):
        examples = [
            each for group in groups[start : start + config.minibatch_prompts] for each in _examples(group, config)
        ]
        tokens = sum(len(example.rollout.token_ids) for example in examples)
        # Without a KL term, a zero advantage adds nothing but its place in the denominator.
        examples = [example for example in examples if example.advantage or config.kl]
        parts = split_by_budget([example.inputs for example in examples], config.microbatch_tokens)
        if examples:
            minibatches.append(MiniBatch([MicroBatch(examples[part], device) for part in parts], tokens))
    return minibatches


def _kept_ids(rollouts: Sequence[Rollout], device: torch.device) -> torch.Tensor:
    """[tokens, widest], padded with -1. A row of nothing but padding stands for the whole vocabulary."""
    counts = np.concatenate([each.kept.counts if each.kept else [0] * len(each.token_ids) for each in rollouts])
    kept = np.full((len(counts), counts.max()), -1)
    kept[np.arange(counts.max()) < counts[:, None]] = [i for each in rollouts if each.kept for i in each.kept.ids]
    return torch.as_tensor(kept, device=device)


def _examples(scored: ScoredGroup, config: TrainConfig) -> list[Example]:
    return [
        Example(scored.group.prompt_ids, rollout, advantage)
        for rollout, advantage in zip(scored.group.rollouts, advantages(scored.rewards, config.std_floor), strict=True)
        if advantage is not None and not (rollout.truncated and config.truncated == "mask")
    ]

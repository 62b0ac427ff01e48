"""The trainer: fp32 master weights, their optimizer, and one GRPO step."""

import copy
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from streamrl.config import Config
from streamrl.learning.batches import MicroBatch, MiniBatch, make_minibatches
from streamrl.learning.logprobs import Scores, response_scores
from streamrl.learning.loss import grpo_loss
from streamrl.messages import ScoredGroup, UpdateStats
from streamrl.modeling.devices import Device
from streamrl.modeling.loading import load_model
from streamrl.modeling.weights import named_weights, read_weights
from streamrl.run_folder import WEIGHTS_FILE

OPTIMIZER_FILE = "optimizer.safetensors"


class Trainer:
    def __init__(self, config: Config, device: Device) -> None:
        self._config = config.train
        self._temperature = config.sampling.temperature
        self.device = device
        self.model = load_model(config.policy.model, device.torch, torch.float32)
        # Copied before any checkpoint is read, so that it is the starting model after a resume too.
        self._reference = copy.deepcopy(self.model).requires_grad_(False) if config.train.kl else None
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=config.train.weight_decay, fused=True)
        if config.train.recompute_activations:
            _recompute_layers(self.model)

    def step(self, number: int, groups: Sequence[ScoredGroup]) -> UpdateStats:
        learning_rate = self._config.learning_rate * min(1.0, number / max(self._config.warmup_steps, 1))
        self.optimizer.param_groups[0]["lr"] = learning_rate
        minibatches = make_minibatches(groups, self._config, self.device.torch)
        # The first update measures its own start-of-step log-probs, and a zero advantage needs none.
        start = {
            part: self.frozen_scores(self.model, part)
            for minibatch in minibatches[1:]
            for part in minibatch.parts
            if not part.flat
        }

        sums: Counter[str] = Counter()
        norms = []
        for minibatch in minibatches:
            measured = self.accumulate_gradients(minibatch, start)
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._config.max_grad_norm)
            if norm.isfinite():
                self.optimizer.step()
                sums.update(measured)
                norms.append(norm.item())
            self.optimizer.zero_grad()

        tokens = max(sums["tokens"], 1)
        return UpdateStats(
            learning_rate=learning_rate,
            tokens=sums["tokens"],
            updates=len(norms),
            skipped_updates=len(minibatches) - len(norms),
            loss=sums["loss"] / tokens,
            kl=sums["kl"] / tokens,
            entropy=sums["entropy"] / max(sums["computed"], 1),
            clip_fraction=sums["clipped"] / tokens,
            sampler_mismatch=sums["mismatch"] / max(sums["compared"], 1),
            grad_norm=sum(norms) / max(len(norms), 1),
        )

    def accumulate_gradients(self, minibatch: MiniBatch, start: dict[MicroBatch, Scores]) -> Counter[str]:
        """Backpropagate the mini-batch's token mean. Returns sums over its tokens."""
        sums = Counter(tokens=minibatch.tokens)
        for part in minibatch.parts:
            reference = self.frozen_scores(self._reference, part).logprobs if self._reference else None
            with self.device.autocast():
                current = response_scores(self.model, part, self._temperature)
            scores_at_start = start.get(part, current)
            at_start, gap = scores_at_start.logprobs.detach(), scores_at_start.like_sampler - part.sampler_logprobs
            anchor = at_start if reference is None else reference
            losses = grpo_loss(current.logprobs, at_start, anchor, gap, part.advantages, self._config)
            (losses.loss.sum() / minibatch.tokens).backward()

            compared = part.advantages != 0
            measures = {"loss": losses.loss, "entropy": current.entropy, "clipped": losses.clipped}
            measures |= {"mismatch": gap.abs() * compared, "compared": compared}
            measures |= {} if reference is None else {"kl": losses.kl}
            sums.update({name: values.sum().item() for name, values in measures.items()}, computed=len(gap))
        return sums

    def save(self, folder: Path) -> None:
        save_file(named_weights(self.model), folder / WEIGHTS_FILE)
        state = self.optimizer.state_dict()["state"]
        moments = {f"{index}.{name}": tensor for index, entry in state.items() for name, tensor in entry.items()}
        save_file(moments, folder / OPTIMIZER_FILE)

    def load(self, folder: Path) -> None:
        read_weights(self.model, folder)
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in load_file(folder / OPTIMIZER_FILE).items():
            index, name = key.split(".")
            # The clone lets go of the file, which pruning will delete.
            state.setdefault(int(index), {})[name] = tensor.clone()
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    @torch.no_grad()
    def frozen_scores(self, model: PreTrainedModel, part: MicroBatch) -> Scores:
        with self.device.autocast():
            return response_scores(model, part, self._temperature)


def _recompute_layers(model: PreTrainedModel) -> None:
    # transformers' own switch works only in train mode, which would turn dropout on.
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

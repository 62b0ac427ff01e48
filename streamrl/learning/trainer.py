"""The trainer: fp32 master weights, their optimizer, and one GRPO step. Under torchrun, every rank runs all of this."""

import copy
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from streamrl.config import Config
from streamrl.learning.batches import MicroBatch, MiniBatch, make_minibatches
from streamrl.learning.checkpoints import load_checkpoint, save_checkpoint
from streamrl.learning.loss import grpo_loss
from streamrl.learning.precision import Masters, narrow
from streamrl.learning.ranks import Ranks, whole
from streamrl.learning.scoring import Scorer, Scores
from streamrl.messages import ScoredGroup, UpdateStats
from streamrl.modeling.forward import is_packed
from streamrl.modeling.loading import load_model
from streamrl.modeling.weights import NamedWeights, named_weights, skeleton, weights_digest

if TYPE_CHECKING:
    from streamrl.learning.adapters import Adapters

MEASURES = ("loss", "kl", "entropy", "clipped", "mismatch", "compared", "computed")


class Trainer:
    def __init__(self, config: Config, ranks: Ranks, model: PreTrainedModel | None = None) -> None:
        self._config, self._ranks, self.device = config.train, ranks, ranks.device
        self.model = model or load_model(config.policy.model, self.device, torch.float32)
        self.start_digest, self.skeleton = weights_digest(self.model), skeleton(self.model)
        # In fp32, the local engine's log-probs are the learner's own.
        self._sampler_is_exact = config.policy.engine == "local" and self.device.dtype is torch.float32

        self._adapters: Adapters | None = None
        self._reference: Scorer | None = None
        if config.train.lora_rank:
            from streamrl.learning import adapters

            self._adapters = adapters.Adapters(self.model, config)
        elif config.train.kl:
            # Copied before any checkpoint is read, so that it is the starting model after a resume too.
            frozen = copy.deepcopy(self.model).requires_grad_(False)
            narrow(frozen, self.device.dtype)
            self._reference = Scorer(frozen, config.sampling.temperature, self.device)
            ranks.shard(self._reference)
        self._policy = Scorer(self.model, config.sampling.temperature, self.device)
        ranks.shard(self._policy)
        # Shards stay in fp32, and are narrowed as they are gathered.
        self.masters = Masters(self.model, self.device.dtype if ranks.count == 1 else torch.float32)
        self._trained = self.masters.weights
        self.optimizer = torch.optim.AdamW(self._trained.values(), weight_decay=config.train.weight_decay, fused=True)

    def step(self, number: int, groups: Sequence[ScoredGroup]) -> UpdateStats:
        learning_rate = self._config.learning_rate * min(1.0, number / max(self._config.warmup_steps, 1))
        self.optimizer.param_groups[0]["lr"] = learning_rate
        minibatches = self.minibatches(groups)
        # The first update measures its own start-of-step log-probs.
        start = {part: self._at_start(part, number) for minibatch in minibatches[1:] for part in minibatch.parts}

        sums: Counter[str] = Counter()
        norms = []
        for minibatch in minibatches:
            measured = self.accumulate_gradients(minibatch, start)
            norm = whole(torch.nn.utils.clip_grad_norm_(self._trained.values(), self._config.max_grad_norm))
            if norm.isfinite():
                self.optimizer.step()
                self.masters.update_model()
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

    def minibatches(self, groups: Sequence[ScoredGroup]) -> list[MiniBatch]:
        shape = self.model.config.get_text_config()
        activations = shape.num_hidden_layers * shape.hidden_size
        return make_minibatches(
            groups, self._config, self._ranks, packed=is_packed(self.model), activations=activations
        )

    def accumulate_gradients(self, minibatch: MiniBatch, start: dict[MicroBatch, Scores | None]) -> Counter[str]:
        """Backpropagate the mini-batch's token mean. Returns sums over its tokens."""
        totals = torch.zeros(len(MEASURES), device=self.device.torch)
        for part in minibatch.parts:
            reference = self._reference_logprobs(part)
            current: Scores = self._policy(part)
            at_start = start.get(part) or current
            old, gap = at_start.logprobs.detach(), at_start.like_sampler - part.sampler_logprobs
            anchor = current.logprobs.detach() if reference is None else reference
            losses = grpo_loss(current.logprobs, old, anchor, gap, part.advantages, self._config)
            # Sharding averages gradients over the ranks, and here they must add up.
            (losses.loss.sum() * (part.counts * self._ranks.count / minibatch.tokens)).backward()

            compared = (part.advantages != 0) & (at_start.logprobs is not part.sampler_logprobs)
            values = losses.loss.detach(), losses.kl, current.entropy, losses.clipped, gap.abs() * compared, compared
            totals += part.counts * torch.stack([*(each.sum() for each in values), torch.ones_like(gap).sum()])
        return Counter(tokens=minibatch.tokens, **dict(zip(MEASURES, self._ranks.total(totals).tolist(), strict=True)))

    @torch.no_grad()
    def frozen_scores(self, part: MicroBatch) -> Scores:
        scores: Scores = self._policy(part)
        return scores

    @torch.no_grad()
    def serving_weights(self) -> NamedWeights:
        """On rank 0, a copy in the engines' dtype, with any adapters merged."""
        weights = {}
        for name, shard in named_weights(self.model).items():
            entry = self._adapters.merged(name, whole(shard)) if self._adapters else (name, whole(shard))
            if entry and self._ranks.rank == 0:
                dtype = self.device.dtype if entry[1].is_floating_point() else entry[1].dtype
                weights[entry[0]] = entry[1].to(dtype, copy=True)
        return weights

    def save(self, folder: Path) -> None:
        save_checkpoint(folder, self._trained, self.optimizer, self._ranks)

    def load(self, folder: Path) -> None:
        load_checkpoint(folder, self._trained, self.optimizer, self._ranks)
        self.masters.update_model()

    def _at_start(self, part: MicroBatch, step: int) -> Scores | None:
        # Ranks must run the same passes, so only a rank on its own can skip one.
        if self._ranks.count == 1:
            if part.flat:
                return None
            if self._sampler_is_exact and part.version == step - 1 and not part.kept.numel():
                return Scores(part.sampler_logprobs, part.sampler_logprobs, part.sampler_logprobs[:0])
        return self.frozen_scores(part)

    @torch.no_grad()
    def _reference_logprobs(self, part: MicroBatch) -> torch.Tensor | None:
        if self._adapters and self._config.kl:
            with self._adapters.switched_off():
                return self.frozen_scores(part).logprobs
        return self._reference(part).logprobs if self._reference else None

"""The doctor's checks of the policy's engine against the real learner."""

import asyncio
import secrets
import shutil
from contextlib import aclosing
from pathlib import Path
from typing import Self

import torch
from msgspec.structs import replace

from streamrl.concurrency import all_of
from streamrl.config import Config
from streamrl.engines.base import Sampler, Sampling
from streamrl.engines.pool import Engines, token_servers
from streamrl.engines.remote.sampler import DOCTOR, Label
from streamrl.errors import FatalError
from streamrl.learning.batches import Branch, MicroBatch
from streamrl.learning.publishing import Publisher
from streamrl.learning.ranks import Ranks
from streamrl.learning.trainer import Trainer
from streamrl.modeling.devices import open_device
from streamrl.modeling.weights import read_weights
from streamrl.prompts import Turn
from streamrl.run_folder import RunFolder
from streamrl.tokenizer import load_tokenizer

# In nats a token. bf16 rounding stays well under it, and a temperature applied on one side only is well over.
PARITY_LIMIT = 0.05
QUESTION = (Turn("user", "Invent a name for a bakery, and say why it fits."),)


class PolicyChecks:
    def __init__(self, config: Config, engines: Engines, folder: RunFolder) -> None:
        self._config, self._engines, self._locks = config, engines, folder.locks
        self._name = DOCTOR + secrets.token_hex(4)
        # In the run's folder, since the servers must be able to read from there.
        self._scratch = folder.path / self._name
        self._ready: tuple[Trainer, Publisher, Sampler] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def parity(self) -> str:
        # One rank with all of its weights stands for any learner, since adapters are published merged.
        config = replace(self._config, train=replace(self._config.train, lora_rank=0, kl=0))
        device = open_device(config.train.device.split(",")[0], config.policy.model)
        trainer = await device.run(Trainer, config, Ranks(device))
        sampler = await self._engines.sampler(self._config.policy, self._name, self._locks)
        parts = trainer, Publisher(trainer, self._config.policy), sampler
        mismatch = await self._serve(0, *parts)
        self._ready = parts
        return f"sampler and learner differ by {mismatch:.1e} nats a token"

    async def there_and_back(self) -> str:
        if not self._ready:
            raise FatalError("not tried; correct the log-prob parity first")
        trainer = self._ready[0]
        await trainer.device.run(_disturb, trainer)
        changed = await self._serve(1, *self._ready)
        await trainer.device.run(read_weights, trainer.model, self._folder(0))
        restored = await self._serve(2, *self._ready)
        return f"A-B-A: they differ by {changed:.1e} on changed weights, and by {restored:.1e} on the first ones again"

    def _folder(self, version: int) -> Path:
        return self._scratch / str(version)

    async def _serve(self, version: int, trainer: Trainer, publisher: Publisher, sampler: Sampler) -> float:
        """Publish the trainer's weights, sample on each replica, and return the mean gap in log-probs."""
        self._folder(version).mkdir(parents=True)
        snapshot = await trainer.device.run(publisher.snapshot, version)
        await asyncio.to_thread(publisher.write, snapshot, self._folder(version), self._folder(version - 1))
        await sampler.follow(version, self._folder(version))
        await self._require_every_replica(version)

        policy = self._config.policy
        prompt_ids = load_tokenizer(policy.model).encode_chat(QUESTION, think=policy.thinking)
        sampling = replace(Sampling.of(self._config.sampling), max_tokens=min(self._config.sampling.max_tokens, 32))
        worst = 0.0
        for rollouts in await all_of(
            *(sampler.sample(prompt_ids, sampling, range(4)) for _ in range(len(policy.server_urls) or 1))
        ):
            batch = MicroBatch([Branch(prompt_ids, rollout, 0.0) for rollout in rollouts], trainer.device.torch)
            scores = await trainer.device.run(trainer.frozen_scores, batch)
            worst = max(worst, (scores.like_sampler - batch.sampler_logprobs).abs().mean().item())
        if not worst <= PARITY_LIMIT:
            raise FatalError(
                f"sampler and learner differ by {worst:.2g} nats a token; start the server with the flags of "
                "`streamrl serve policy --print`, and without quantisation or SGLANG_RETURN_ORIGINAL_LOGPROB"
            )
        return worst

    async def _require_every_replica(self, version: int) -> None:
        for server in token_servers(self._config.policy):
            async with aclosing(server):
                label = Label.parse(await server.read_label())
            if not label or (label.run_id, label.version) != (self._name, version):
                raise FatalError(f"{server.url} did not take the weights; look at its log")


@torch.no_grad()
def _disturb(trainer: Trainer) -> None:
    """Change the layers and the output head, each enough to show if a server keeps the old one."""
    torch.manual_seed(0)
    for parameter in trainer.model.parameters():
        parameter.mul_(1 + 0.03 * torch.randn_like(parameter))
    trainer.model.get_output_embeddings().weight *= 1.2

"""The stages that the commands are made of. Each skips what an earlier call has finished."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from streamrl.cli.bars import progress_bar
from streamrl.cli.frozen_models import Reply, ask_each
from streamrl.cli.terminal import say
from streamrl.config import Config
from streamrl.data.writing import write_rows
from streamrl.engines.base import Advisor
from streamrl.engines.memo import MEMO_FILE
from streamrl.engines.pool import free_memory
from streamrl.fitting.examples import Example
from streamrl.fitting.folder import hold_to
from streamrl.fitting.recipe import Recipe
from streamrl.fitting.sft import fine_tune, latest_checkpoint
from streamrl.modeling.devices import open_device
from streamrl.seeds import digest

T = TypeVar("T")

TRAINED_FOLDERS = ("sft", "grpo", "model")


@dataclass(frozen=True)
class Stages:
    source: str
    overrides: Sequence[str]
    config: Config
    folder: Path

    @property
    def device(self) -> str:
        """TRL's trainer takes the first GPU that it sees."""
        return "cpu" if self.config.train.device.startswith("cpu") else "auto"

    async def measure(
        self, stage: str, role: str, model: str, calls: Mapping[str, Callable[[Advisor], Awaitable[T]]]
    ) -> list[Reply[T]]:
        """Ask `model` in the role's place, and in this process."""
        local = replace(getattr(self.config, role), model=model, engine="local", urls=(), device=self.device)
        return await self.ask(stage, role, replace(self.config, **{role: local}), calls)

    async def ask(
        self, stage: str, role: str, config: Config, calls: Mapping[str, Callable[[Advisor], Awaitable[T]]]
    ) -> list[Reply[T]]:
        free_memory()
        replies = await ask_each(role, config, self.folder / MEMO_FILE, stage, calls)
        write_rows(self.folder / f"{stage}.jsonl", map(msgspec.to_builtins, replies))
        return replies

    @property
    def has_trained(self) -> bool:
        return any(out.exists() or latest_checkpoint(out) for out in map(self.folder.joinpath, TRAINED_FOLDERS))

    def hold(self, settings: Mapping[str, Any]) -> None:
        """Once weights have been trained, what shaped them cannot change."""
        hold_to(self.folder, settings, begun=self.has_trained)

    def hold_tuning(self, model: str, examples: Sequence[Example], recipe: Recipe) -> None:
        train = self.config.train
        self.hold(
            {f"--{key.replace('_', '-')}": value for key, value in asdict(recipe).items()}
            | {"train.lora_rank": train.lora_rank, "train.lora_alpha": train.lora_alpha}
            | {"run.seed": self.config.run.seed, "the model": model, "the training data": content_digest(examples)}
        )

    async def fine_tune(self, name: str, model: str, examples: Sequence[Example], recipe: Recipe) -> Path:
        self.hold_tuning(model, examples, recipe)
        out = self.folder / name
        if not out.exists():
            free_memory()
            device = open_device(self.device, model)
            say(f"Fine-tuning {model} on {len(examples):,} rows, of {sum(map(len, examples)):,} tokens")
            with progress_bar("fine-tuning") as show:

                def on_step(step: int, steps: int, loss: float) -> None:
                    show(step, steps, f"loss {loss:.3f}")

                await device.run(fine_tune, model, examples, recipe, self.config, device, out, on_step)
        return out


def content_digest(value: Any) -> str:
    return digest(msgspec.json.encode(value).decode())

"""The stages that the commands are made of. Each skips what an earlier call has finished."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from streamrl.cli.bars import progress_bar
from streamrl.cli.terminal import say
from streamrl.config import AdvisorConfig, Config
from streamrl.engines.base import Advisor
from streamrl.engines.pool import Engines, free_memory
from streamrl.fitting.examples import Example
from streamrl.fitting.folder import Reply, hold_to, kept_replies, replies_in
from streamrl.fitting.recipe import Recipe
from streamrl.fitting.sft import fine_tune, latest_checkpoint
from streamrl.modeling.devices import open_device
from streamrl.seeds import digest

T = TypeVar("T")
A = TypeVar("A", bound=AdvisorConfig)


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

    def hold(self, settings: Mapping[str, Any]) -> None:
        """For settings that every stage depends on."""
        hold_to(self.folder, settings, begun=self.has_replies("*"))

    def has_replies(self, stage: str) -> bool:
        return any(map(replies_in, self.folder.glob(f"{stage}.jsonl")))

    def in_process(self, settings: A, model: str) -> A:
        return replace(settings, model=model, engine="local", urls=(), device=self.device, thinking=False)

    async def ask_all(
        self,
        name: str,
        settings: AdvisorConfig,
        kind: type[T],
        calls: Mapping[str, Callable[[Advisor], Awaitable[T]]],
    ) -> list[Reply[T]]:
        shaping = {key: getattr(settings, key) for key in ("thinking", "max_tokens", "temperature", "top_p", "top_k")}
        self.hold(shaping)

        async def with_advisor(call: Callable[[Advisor], Awaitable[T]]) -> T:
            return await call(await engines.advisor(settings))

        free_memory()
        async with aclosing(Engines()) as engines:
            with progress_bar(name) as show:
                return await kept_replies(
                    self.folder / f"{name}.jsonl",
                    kind,
                    {key: partial(with_advisor, call) for key, call in calls.items()},
                    settings.jobs,
                    self.config.run.job_seconds,
                    show,
                )

    async def fine_tune(self, name: str, model: str, examples: Sequence[Example], recipe: Recipe) -> Path:
        train, out = self.config.train, self.folder / name
        shaping = {f"--{key.replace('_', '-')}": value for key, value in asdict(recipe).items()}
        shaping |= {"the model": model, "train.lora_rank": train.lora_rank, "train.lora_alpha": train.lora_alpha}
        hold_to(self.folder, shaping, begun=out.exists() or bool(latest_checkpoint(out)) or self.has_replies("after*"))
        if not out.exists():
            free_memory()
            device = open_device(self.device)
            say(f"Fine-tuning {model} on {len(examples):,} rows, of {sum(map(len, examples)):,} tokens")
            with progress_bar("fine-tuning") as show:

                def on_step(step: int, steps: int, loss: float) -> None:
                    show(step, steps, f"loss {loss:.3f}")

                await device.run(fine_tune, model, examples, recipe, self.config, device, out, on_step)
        return out


def content_digest(value: Any) -> str:
    return digest(msgspec.json.encode(value).decode())

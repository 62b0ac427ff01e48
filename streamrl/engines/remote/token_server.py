"""What vLLM and SGLang both offer, each in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from streamrl.config import ModelConfig
from streamrl.engines.base import Question, Sampling
from streamrl.engines.remote.server import Server, ServerFaultError
from streamrl.errors import RunFailedError
from streamrl.messages import KeptIds, Rollout
from streamrl.tokenizer import load_tokenizer


class ModelCard(msgspec.Struct):
    id: str
    max_model_len: int


class _Models(msgspec.Struct):
    data: list[ModelCard]


class TokenServer(Server, ABC):
    health_path = "/health"

    def __init__(self, url: str, config: ModelConfig) -> None:
        super().__init__(url, config)
        self.tokenizer = load_tokenizer(config.model)

    async def card(self) -> ModelCard:
        return (await self.get("/v1/models", _Models)).data[0]

    async def check_model(self) -> None:
        """SGLang answers under any name, so a wrong model would go unnoticed."""
        if (served := (await self.card()).id) != self.config.model:
            raise RunFailedError(f"{self.url} serves {served}, not {self.config.model}; correct the model or the URL")

    def rollout(
        self, token_ids: list[int], logprobs: list[float], finish: str, version: int, kept: KeptIds | None = None
    ) -> Rollout:
        if finish not in ("stop", "length"):
            raise ServerFaultError(f"{self.url} ended a rollout with {finish!r}")
        try:
            return Rollout(token_ids, logprobs, version, finish == "length", kept)
        except ValueError as error:
            raise ServerFaultError(f"{self.url}: {error}") from None

    def chat_fields(self, question: Question) -> dict[str, Any]:
        return {
            **sampling_fields(question.sampling),
            "max_completion_tokens": question.sampling.max_tokens,
            "chat_template_kwargs": {"enable_thinking": question.think},
        }

    @abstractmethod
    async def generate(self, prompt_ids: list[int], sampling: Sampling, seed: int, salt: str, version: int) -> Rollout:
        """Only requests with the same `salt` share the prefix cache."""

    @abstractmethod
    async def prompt_logprobs(self, token_ids: list[int], salt: str) -> list[float]:
        """At temperature 1, for every token but the first."""

    @abstractmethod
    async def next_logprobs(self, prompt_ids: list[int], candidates: Sequence[int]) -> list[float]: ...

    @abstractmethod
    async def read_label(self) -> str:
        """A string that the server keeps in memory for its callers, and loses on a restart."""

    @abstractmethod
    async def write_label(self, label: str) -> None: ...

    @abstractmethod
    async def load_weights(self, folder: Path) -> None:
        """Running requests pause, and then continue."""


def sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """All of them, since a server fills any gap from the model's generation config."""
    neutral = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    return {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k, **neutral}

"""What the workers need from an engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt

from streamrl.config import AdvisorConfig, SamplingConfig
from streamrl.errors import BadReplyError, ContextOverflowError, CutOffError
from streamrl.messages import Rollout
from streamrl.prompts import Conversation
from streamrl.seeds import derive_seed

T = TypeVar("T")


class Sampling(msgspec.Struct, frozen=True):
    """The whole distribution to sample from. An engine takes nothing from a model's generation config."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int

    @classmethod
    def of(cls, config: SamplingConfig | AdvisorConfig) -> "Sampling":
        return cls(config.max_tokens, config.temperature, config.top_p, config.top_k)


ONE_TOKEN = Sampling(max_tokens=1, temperature=1.0, top_p=1.0, top_k=0)


class Regex(msgspec.Struct, frozen=True):
    pattern: str


class JsonSchema(msgspec.Struct, frozen=True):
    schema: dict[str, Any]

    @property
    def with_layout(self) -> dict[str, Any]:
        """For llguidance: one spacing on every engine, which is also the one that fitted models are trained on."""
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return self.schema | {"x-guidance": layout}


Form = Regex | JsonSchema
# Each choice's probability out of the whole vocabulary, or why there are none.
Odds = list[float] | BadReplyError | ContextOverflowError


class Question(msgspec.Struct, frozen=True):
    messages: Conversation
    form: Form | None
    """Binds the answer only, so that the model can think first."""
    sampling: Sampling
    think: bool
    seed: int


class Sampler(Protocol):
    """The policy: token ids in, token ids out."""

    async def sample(self, prompt_ids: list[int], sampling: Sampling, seeds: Sequence[int]) -> list[Rollout]:
        """One rollout for each seed."""

    async def follow(self, version: int, folder: Path) -> None:
        """Serve these weights, unless newer ones are served already. Running rollouts continue."""

    def versions(self) -> dict[str, int]:
        """The version that each replica was last seen to hold."""


class Advisor(Protocol):
    """A frozen model: messages in, text or probabilities out."""

    async def answer(self, question: Question) -> str:
        """The reply without its thinking. One that was cut off raises BadReplyError."""

    async def choose(self, conversations: Sequence[Conversation], choices: Sequence[str]) -> list[Odds]:
        """For each conversation, the probabilities of one-token replies. One may fail while the others succeed."""

    def sharing(self, leads: Sequence[Conversation]) -> AbstractAsyncContextManager[None]:
        """Announces that each call made inside begins much like one of `leads`, so that the common part is kept."""


async def answer_so_far(advisor: Advisor, question: Question) -> tuple[str, bool]:
    """A policy's answer stands even if it was cut off, and this says whether it was."""
    try:
        return await advisor.answer(question), False
    except CutOffError as cut:
        return cut.answer, True


async def ask(
    advisor: Advisor,
    config: AdvisorConfig,
    messages: Conversation,
    form: Form | None,
    parse: Callable[[str], T],
    seed: int,
) -> T:
    """Ask until a reply parses, with a new seed each time."""
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(BadReplyError), stop=stop_after_attempt(config.attempts), reraise=True
    )
    async for attempt in retrying:
        with attempt:
            attempt_seed = derive_seed(seed, attempt.retry_state.attempt_number)
            question = Question(messages, form, Sampling.of(config), config.thinking, attempt_seed)
            parsed = parse(await advisor.answer(question))
    return parsed

"""The local engine, as both sampler and advisor."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from streamrl import metrics
from streamrl.config import ModelConfig
from streamrl.engines.base import Odds, Question, Sampling
from streamrl.engines.local.decoder import Decoder, Row
from streamrl.engines.local.guidance import Guide, Guides
from streamrl.engines.local.loading import load_for_inference
from streamrl.engines.local.stock_decoder import StockDecoder
from streamrl.errors import ContextOverflowError, CutOffError
from streamrl.messages import Rollout
from streamrl.modeling.devices import Device, open_device
from streamrl.modeling.forward import is_packed, next_token_odds
from streamrl.modeling.weights import read_weights
from streamrl.prompts import Conversation
from streamrl.tokenizer import load_tokenizer


class LocalEngine:
    def __init__(self, config: ModelConfig, device: Device) -> None:
        self._device = device
        self._tokenizer = load_tokenizer(config.model)
        self._model = load_for_inference(config, device)
        decoder = Decoder if is_packed(self._model) else StockDecoder
        self._decoder = decoder(self._model, self._tokenizer.stop_ids, config.cache_tokens)
        self._results: dict[Row, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, config: ModelConfig) -> "LocalEngine":
        device = open_device(config.device, config.model)
        return await device.run(cls, config, device)

    async def sample(self, prompt_ids: list[int], sampling: Sampling, seeds: Sequence[int]) -> list[Rollout]:
        self._check_fits(len(prompt_ids) + sampling.max_tokens)
        rows = [Row(prompt_ids, sampling, random.Random(seed)) for seed in seeds]
        await self._generate(rows)
        return [Rollout(row.token_ids, row.logprobs, row.version, truncated=not row.stopped) for row in rows]

    async def follow(self, version: int, folder: Path) -> None:
        if version > self._decoder.version:
            await self._device.run(self._load, version, folder)

    def versions(self) -> dict[str, int]:
        return {"local": self._decoder.version}

    async def answer(self, question: Question) -> str:
        prompt_ids = await asyncio.to_thread(self._tokenizer.encode_chat, question.messages, think=question.think)
        self._check_fits(len(prompt_ids) + 1)
        room = min(question.sampling.max_tokens, self._tokenizer.context - len(prompt_ids))
        guide = await self._device.run(self._guide, question, prompt_ids)
        row = Row(prompt_ids, replace(question.sampling, max_tokens=room), random.Random(question.seed), guide)
        await self._generate([row])
        answer = self._tokenizer.answer(prompt_ids, self._tokenizer.decode(row.token_ids))
        if not row.stopped:
            self._check_fits(len(prompt_ids) + question.sampling.max_tokens)
            raise CutOffError(f"the reply was cut off at max_tokens = {room}", answer)
        return answer

    async def choose(self, conversations: Sequence[Conversation], choices: Sequence[str]) -> list[Odds]:
        # Off the device's thread, which meanwhile scores another group.
        prompts = await asyncio.to_thread(self._tokenizer.encode_chats, conversations, think=False)
        fitting = [prompt for prompt in prompts if not self._overflow(len(prompt))]
        odds = iter(await self._device.run(next_token_odds, self._model, fitting, self._tokenizer.choice_ids(choices)))
        metrics.count_tokens(prompt=sum(map(len, fitting)), generated=0)
        return [self._overflow(len(prompt)) or next(odds) for prompt in prompts]

    def sharing(self, leads: Sequence[Conversation]) -> AbstractAsyncContextManager[None]:
        # The token tree finds what is shared by itself.
        return nullcontext()

    @cached_property
    def _guides(self) -> Guides:
        return Guides(self._tokenizer, self._model.config.get_text_config().vocab_size)

    def _guide(self, question: Question, prompt_ids: list[int]) -> Guide | None:
        return self._guides.start(question.form, prompt_ids, think=question.think) if question.form else None

    def _load(self, version: int, folder: Path) -> None:
        if version > self._decoder.version:
            read_weights(self._model, folder)
            self._decoder.version = version

    def _overflow(self, tokens: int) -> ContextOverflowError | None:
        context = self._tokenizer.context
        return ContextOverflowError(f"{tokens} tokens do not fit a context of {context}") if tokens > context else None

    def _check_fits(self, tokens: int) -> None:
        if overflow := self._overflow(tokens):
            raise overflow

    async def _generate(self, rows: list[Row]) -> None:
        results = {row: asyncio.get_running_loop().create_future() for row in rows}
        self._results |= results
        self._decoder.waiting.extend(rows)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            await asyncio.gather(*results.values())
        finally:
            for row in rows:
                row.abandoned = True
                del self._results[row]
        metrics.count_tokens(
            prompt=sum(len(row.prompt_ids) for row in rows), generated=sum(len(row.token_ids) for row in rows)
        )

    async def _drive(self) -> None:
        while any(not result.done() for result in self._results.values()):
            failure = None
            try:
                ended = await self._device.run(self._decoder.advance)
            except Exception as error:
                ended, failure = self._decoder.reset(), error
            for row in ended:
                if (result := self._results.get(row)) and not result.done():
                    result.set_exception(failure) if failure else result.set_result(None)

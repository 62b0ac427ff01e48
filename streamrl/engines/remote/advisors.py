"""A judge or tutor on vLLM, on SGLang, or behind any OpenAI-compatible API."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import structlog

from streamrl import metrics
from streamrl.concurrency import all_of
from streamrl.engines.base import ONE_TOKEN, JsonSchema, Odds, Question
from streamrl.engines.remote.chat import ChatReply, chat, response_format
from streamrl.engines.remote.replicas import Replicas
from streamrl.engines.remote.server import RejectedError, Server
from streamrl.engines.remote.token_server import TokenServer
from streamrl.errors import BadReplyError, ContextOverflowError
from streamrl.prompts import Conversation, Turn

API_TOP_LOGPROBS = 20
# Reasoning models refuse these, each in its own mix. A reply is parsed and validated without them all the same.
DISPENSABLE = ("temperature", "top_p", "seed", "response_format")
WORD_JOINER = "\u2060"

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)

log = structlog.get_logger()


class ServerAdvisor:
    def __init__(self, replicas: Replicas[TokenServer]) -> None:
        self._replicas = replicas
        self._tokenizer = replicas.servers[0].tokenizer
        self._checked: set[TokenServer] = set()
        self._opens_thinking = self._tokenizer.opens_thinking(
            self._tokenizer.encode_chat((Turn("user", "?"),), think=True)
        )

    async def answer(self, question: Question) -> str:
        reply = await self._replicas.call(partial(self._chat, question))
        return reply.answer(opened=question.think and self._opens_thinking)

    async def choose(self, conversations: Sequence[Conversation], choices: Sequence[str]) -> list[Odds]:
        prompts = await asyncio.to_thread(self._tokenizer.encode_chats, conversations, think=False)
        tokens = self._tokenizer.choice_ids(choices)

        async def ask(prompt_ids: list[int], server: TokenServer) -> list[float]:
            await self._check(server)
            logprobs = await server.next_logprobs(prompt_ids, tokens)
            metrics.count_tokens(prompt=len(prompt_ids), generated=1)
            return list(map(math.exp, logprobs))

        return await all_of(*(_or_failure(self._replicas.call(partial(ask, prompt_ids))) for prompt_ids in prompts))

    @asynccontextmanager
    async def sharing(self, leads: Sequence[Conversation]) -> AsyncIterator[None]:
        async def warm(messages: Conversation) -> None:
            # A lead that cannot be served will fail again as a real call, where the failure is recorded.
            with suppress(BadReplyError, ContextOverflowError):
                think = self._replicas.servers[0].config.thinking
                await self._replicas.call(partial(self._chat, Question(messages, None, ONE_TOKEN, think, 0)))

        with self._replicas.pinned():
            # Requests that arrive together would each compute the part that they share.
            for wave in (leads[:1], leads[1:]):
                await all_of(*map(warm, wave))
            yield

    async def _chat(self, question: Question, server: TokenServer) -> ChatReply:
        await self._check(server)
        messages = tuple(Turn(turn.role, self._as_text(turn.content)) for turn in question.messages)
        reply = await chat(server, "/v1/chat/completions", messages, server.chat_fields(question))
        # vLLM lowers the limit without a word when the context is nearly full.
        cut_early = reply.usage and reply.usage.completion_tokens < question.sampling.max_tokens
        if reply.choices[0].finish_reason == "length" and cut_early:
            raise ContextOverflowError(f"{server.url} cut a reply short, at the end of its context")
        return reply

    def _as_text(self, content: str) -> str:
        """A server would read a control token in a message as one, and an answer could then end the judge's turn."""
        return self._tokenizer.control_token.sub(lambda token: token[0][0] + WORD_JOINER + token[0][1:], content)

    async def _check(self, server: TokenServer) -> None:
        if server not in self._checked:
            await server.check_model()
            self._checked.add(server)


class ApiAdvisor:
    def __init__(self, replicas: Replicas[Server], api_fields: dict[str, Any]) -> None:
        self._replicas = replicas
        self._api_fields = api_fields
        self._refused: set[str] = set()

    async def answer(self, question: Question) -> str:
        sampling = question.sampling
        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": question.seed}
        fields |= {"max_completion_tokens": sampling.max_tokens, **response_format(question.form)}
        answer = (await self._chat(question.messages, fields)).answer()
        # Where the schema is refused or ignored, models like to fence their JSON.
        fenced = isinstance(question.form, JsonSchema) and _FENCED.fullmatch(answer)
        return fenced[1] if fenced else answer

    async def choose(self, conversations: Sequence[Conversation], choices: Sequence[str]) -> list[Odds]:
        fields = {"max_completion_tokens": 1, "temperature": 1.0, "top_p": 1.0}
        fields |= {"logprobs": True, "top_logprobs": API_TOP_LOGPROBS}

        async def ask(messages: Conversation) -> list[float]:
            if not (candidates := (await self._chat(messages, fields)).first_candidates):
                raise BadReplyError("the reply has no log-probs")
            return [sum(math.exp(c.logprob) for c in candidates if c.token.strip() == each) for each in choices]

        return await all_of(*(_or_failure(ask(messages)) for messages in conversations))

    def sharing(self, leads: Sequence[Conversation]) -> AbstractAsyncContextManager[None]:
        # A hosted API caches as it sees fit, and would charge for the warming.
        return nullcontext()

    async def _chat(self, messages: Conversation, fields: dict[str, Any]) -> ChatReply:
        while True:
            sent = {name: value for name, value in fields.items() if name not in self._refused}
            call = partial(chat, path="/chat/completions", messages=messages, fields=sent | self._api_fields)
            try:
                return await self._replicas.call(call)
            except RejectedError as error:
                if (field := _field_at_fault(error)) not in DISPENSABLE or field not in sent:
                    raise
                if field not in self._refused:
                    log.warning("the API refuses a field, which is left out from now on", field=field, cause=str(error))
                self._refused.add(field)


def _field_at_fault(error: RejectedError) -> str:
    # OpenAI names no parameter for some faults of a schema, and other providers never name one.
    if re.search("schema|response_format", f"{error.parameter} {error}", re.IGNORECASE):
        return "response_format"
    return error.parameter or ""


async def _or_failure(odds: Awaitable[list[float]]) -> Odds:
    try:
        return await odds
    except (BadReplyError, ContextOverflowError) as error:
        return error

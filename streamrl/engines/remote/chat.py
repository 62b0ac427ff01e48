"""The chat completions API, which vLLM, SGLang and hosted models share."""

from typing import Any

import msgspec

from streamrl import metrics
from streamrl.engines.base import Form, JsonSchema
from streamrl.engines.remote.server import Server, ServerFaultError
from streamrl.errors import BadReplyError, CutOffError
from streamrl.prompts import Conversation
from streamrl.thinking import CLOSE, strip_thinking


class Candidate(msgspec.Struct):
    token: str
    logprob: float


class _Position(msgspec.Struct):
    top_logprobs: list[Candidate] = []


class _Logprobs(msgspec.Struct):
    content: list[_Position] | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class ChatReply(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None

    def answer(self, *, opened: bool = False) -> str:
        """`opened`: the chat template began a thinking block, which the server may or may not have split off."""
        choice = self.choices[0]
        content = choice.message.content or ""
        answer = strip_thinking(content, opened=not self.split_thinking and (opened or CLOSE in content))
        if choice.finish_reason in ("stop", None):
            return answer
        problem = f"the reply was cut off ({choice.finish_reason}); max_tokens may be too small"
        raise CutOffError(problem, answer) if choice.finish_reason == "length" else BadReplyError(problem)

    @property
    def split_thinking(self) -> bool:
        message = self.choices[0].message
        return message.reasoning is not None or message.reasoning_content is not None

    @property
    def first_candidates(self) -> list[Candidate]:
        logprobs = self.choices[0].logprobs
        return logprobs.content[0].top_logprobs if logprobs and logprobs.content else []


async def chat(server: Server, path: str, messages: Conversation, fields: dict[str, Any]) -> ChatReply:
    reply = await server.infer(path, {"model": server.config.model, "messages": messages, **fields}, ChatReply)
    if reply.usage:
        metrics.count_tokens(prompt=reply.usage.prompt_tokens, generated=reply.usage.completion_tokens)
    if reply.choices[0].finish_reason in ("abort", "error"):
        raise ServerFaultError(f"{server.url} aborted a reply")
    return reply


def response_format(form: Form | None) -> dict[str, Any]:
    if not isinstance(form, JsonSchema):
        return {}
    schema = {"name": "reply", "strict": True, "schema": form.schema}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}

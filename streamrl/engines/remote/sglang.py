"""SGLang's dialect."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from streamrl.engines.base import ONE_TOKEN, JsonSchema, Question, Regex, Sampling
from streamrl.engines.remote.chat import response_format
from streamrl.engines.remote.server import ServerFaultError
from streamrl.engines.remote.token_server import TokenServer, sampling_fields
from streamrl.messages import Rollout

ADMIN_KEY = "SGLANG_ADMIN_API_KEY"

_Entry = tuple[float, int, str | None]


class _Finish(msgspec.Struct):
    type: str


class _Meta(msgspec.Struct):
    finish_reason: _Finish
    output_token_logprobs: list[_Entry] = []
    input_token_logprobs: list[tuple[float | None, int, str | None]] = []
    output_token_ids_logprobs: list[list[_Entry]] = []


class _Generation(msgspec.Struct):
    meta_info: _Meta
    output_ids: list[int] = []


class SglangServer(TokenServer):
    # Its /health generates a token, which a server that was left paused never would.
    health_path = "/model_info"

    async def generate(self, prompt_ids: list[int], sampling: Sampling, seed: int, salt: str, version: int) -> Rollout:
        reply = await self._generate(prompt_ids, sampling, self._seed("sampling_seed", seed), cache_salt=salt)
        logprobs = [entry[0] for entry in reply.meta_info.output_token_logprobs]
        return self.rollout(reply.output_ids, logprobs, reply.meta_info.finish_reason.type, version)

    async def prompt_logprobs(self, token_ids: list[int], salt: str) -> list[float]:
        reply = await self._generate(token_ids, ONE_TOKEN, {}, cache_salt=salt, logprob_start_len=0)
        return [logprob for logprob, _, _ in reply.meta_info.input_token_logprobs if logprob is not None]

    async def next_logprobs(self, prompt_ids: list[int], candidates: Sequence[int]) -> list[float]:
        reply = await self._generate(prompt_ids, ONE_TOKEN, {}, token_ids_logprob=list(candidates))
        found = {
            token: logprob for entries in reply.meta_info.output_token_ids_logprobs for logprob, token, _ in entries
        }
        if found.keys() != set(candidates):
            raise ServerFaultError(f"{self.url} did not give the log-probs that were asked for")
        return [found[token] for token in candidates]

    def chat_fields(self, question: Question) -> dict[str, Any]:
        wanted = JsonSchema(question.form.with_layout) if isinstance(question.form, JsonSchema) else question.form
        form = {"regex": wanted.pattern} if isinstance(wanted, Regex) else response_format(wanted)
        top_k = {"top_k": question.sampling.top_k or -1}
        return super().chat_fields(question) | top_k | form | self._seed("seed", question.seed)

    async def read_label(self) -> str:
        return str((await self.get("/model_info", dict[str, Any]))["weight_version"])

    async def write_label(self, label: str) -> None:
        await self._control("/update_weight_version", new_version=label, abort_all_requests=False)

    async def load_weights(self, folder: Path) -> None:
        try:
            await self._control("/pause_generation", mode="in_place")
            # A flush is refused while requests are paused. The salt keeps old state from new requests instead.
            await self._control("/update_weights_from_disk", model_path=str(folder), flush_cache=False)
        finally:
            await self._control("/continue_generation")

    def key_variable(self, path: str) -> str:
        ordinary = super().key_variable(path)
        return f"{ADMIN_KEY}, or else ${ordinary}" if "weight" in path or path.endswith("_generation") else ordinary

    def _seed(self, field: str, seed: int) -> dict[str, int]:
        # Seeded sampling needs a GPU kernel, and its absence kills the server.
        return {} if "cpu" in self.config.device else {field: seed}

    async def _control(self, path: str, **body: Any) -> None:
        await self.request("POST", path, body, self.config.request_seconds, os.environ.get(ADMIN_KEY))

    async def _generate(
        self, prompt_ids: list[int], sampling: Sampling, seed: dict[str, int], **fields: Any
    ) -> _Generation:
        parameters = sampling_fields(sampling) | seed
        parameters |= {"top_k": sampling.top_k or -1, "max_new_tokens": sampling.max_tokens}
        parameters["stop_token_ids"] = sorted(self.tokenizer.stop_ids)
        body = {"input_ids": prompt_ids, "sampling_params": parameters, "return_logprob": True}
        return await self.infer("/generate", body | fields, _Generation)

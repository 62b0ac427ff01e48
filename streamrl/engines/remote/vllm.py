"""vLLM's dialect."""

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from streamrl.engines.base import ONE_TOKEN, Question, Regex, Sampling
from streamrl.engines.remote.server import ServerFaultError
from streamrl.engines.remote.token_server import TokenServer, sampling_fields
from streamrl.errors import ContextOverflowError, RunFailedError
from streamrl.messages import KeptIds, Rollout

# The most that a server gives by default.
TOP_LOGPROBS = 20
NO_CHANCE = -9999.0


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]


class _PromptLogprob(msgspec.Struct):
    logprob: float


class _Choice(msgspec.Struct):
    finish_reason: str
    token_ids: list[int]
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[int, _PromptLogprob] | None] | None = None


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


class VllmServer(TokenServer):
    async def generate(self, prompt_ids: list[int], sampling: Sampling, seed: int, salt: str, version: int) -> Rollout:
        # vLLM reports log-probs from before the temperature, which can only be applied with the rivals' in hand.
        rivals = 0 if sampling.temperature == 1 else min(sampling.top_k or TOP_LOGPROBS, TOP_LOGPROBS)
        choice = await self._complete(prompt_ids, sampling, seed=seed, cache_salt=salt, logprobs=rivals)
        reported = choice.logprobs or _Logprobs([], [])
        rollout = self.rollout(choice.token_ids, reported.token_logprobs, choice.finish_reason, version)
        if rollout.truncated and len(rollout.token_ids) < sampling.max_tokens:
            raise ContextOverflowError(f"{self.url} cut a rollout short, at the end of its context")
        if not rivals:
            return rollout
        try:
            logprobs, kept = await asyncio.to_thread(temper, choice.token_ids, reported.top_logprobs, sampling)
        except (KeyError, ValueError):
            raise ServerFaultError(f"{self.url} sent top log-probs that do not match its tokens") from None
        return self.rollout(choice.token_ids, logprobs, choice.finish_reason, version, kept)

    async def prompt_logprobs(self, token_ids: list[int], salt: str) -> list[float]:
        only_best = msgspec.structs.replace(ONE_TOKEN, top_k=1)
        choice = await self._complete(token_ids, only_best, cache_salt=salt, prompt_logprobs=0, logprobs=2)
        # Processed log-probs give the runner-up no chance. Asking is less fragile than reading /server_info.
        if choice.logprobs and min(choice.logprobs.top_logprobs[0].values()) <= NO_CHANCE:
            raise RunFailedError(f"{self.url} reports processed log-probs; start it with --logprobs-mode raw_logprobs")
        return [
            each[token].logprob for token, each in zip(token_ids, choice.prompt_logprobs or [], strict=False) if each
        ]

    async def next_logprobs(self, prompt_ids: list[int], candidates: Sequence[int]) -> list[float]:
        choice = await self._complete(prompt_ids, ONE_TOKEN, logprobs=0, logprob_token_ids=list(candidates))
        try:
            return [(choice.logprobs or _Logprobs([], [])).top_logprobs[0][f"token_id:{each}"] for each in candidates]
        except LookupError:
            raise ServerFaultError(f"{self.url} did not give the log-probs that were asked for") from None

    def chat_fields(self, question: Question) -> dict[str, Any]:
        form = question.form
        structure = {"regex": form.pattern} if isinstance(form, Regex) else {"json": form.with_layout} if form else None
        return super().chat_fields(question) | {"seed": question.seed, "structured_outputs": structure}

    async def read_label(self) -> str:
        return str((await self.get("/weight_info", dict[str, Any]))["weight_version"])

    async def write_label(self, label: str) -> None:
        await self.request("POST", "/update_weight_version", {"new_version": label})

    async def load_weights(self, folder: Path) -> None:
        seconds = self.config.request_seconds
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        try:
            await self.request("POST", "/pause?mode=keep&clear_cache=false", seconds=seconds)
            await self.request("POST", "/collective_rpc", reload, seconds)
        finally:
            await self.request("POST", "/resume")

    async def _complete(self, prompt_ids: list[int], sampling: Sampling, **fields: Any) -> _Choice:
        body = sampling_fields(sampling) | {
            "prompt": prompt_ids,
            "max_tokens": sampling.max_tokens,
            "stop_token_ids": sorted(self.tokenizer.stop_ids),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        return (await self.infer("/v1/completions", body | fields, _Completion)).choices[0]


def temper(token_ids: list[int], tops: list[dict[str, float]], sampling: Sampling) -> tuple[list[float], KeptIds]:
    """Each token's log-prob at the sampling temperature, renormalised over the ids that the sampler kept."""
    logprobs, kept = [], KeptIds([], [])
    for token, top in zip(token_ids, tops, strict=True):
        ranked = sorted(top.items(), key=lambda item: item[1], reverse=True)
        weights = [math.exp((value - ranked[0][1]) / sampling.temperature) for _, value in ranked]
        sampled, enough = f"token_id:{token}", sampling.top_p * sum(weights)
        mass, before = 0.0, len(kept.ids)
        for (name, _), weight in zip(ranked, weights, strict=True):
            # Rounding can put the sampled token just outside the nucleus as it is worked out here.
            if mass < enough or name == sampled:
                mass += weight
                kept.ids.append(int(name.removeprefix("token_id:")))
        kept.counts.append(len(kept.ids) - before)
        logprobs.append((top[sampled] - ranked[0][1]) / sampling.temperature - math.log(mass))
    return logprobs, kept

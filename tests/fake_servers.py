"""Strict imitations of vLLM, SGLang and a hosted API, over real HTTP and a real tiny model.

They keep the real servers' traps: unknown fields that vanish, defaults that abort, a reload that skips a tied head.
A request that a real server would quietly misread is noted in `violations`, which every test requires to be empty.
"""

import asyncio
import json
import random
from pathlib import Path

import torch
from aiohttp import web
from safetensors.torch import load_file

from tests import tiny
from tests.fakes import NO
from tests.servers import free_port

SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}
HANG = object()


def error(status, message, headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


class FakeServer:
    chat_path, chat_required, chat_optional, thinking_field = "/v1/chat/completions", set(), set(), None

    def __init__(self, model, context=4096, dtype=torch.float32, keeps_head=False):
        self.name, self.context, self.dtype, self.keeps_head = model, context, dtype, keeps_head
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.violations, self.requests, self.script, self.loads = [], [], [], []
        self.open = self.most_open = 0
        self.delay = 0
        self.reply = lambda body: {"content": "Fine.\nScore: 70"}
        self.boot()

    def boot(self):
        """The state after a start: base weights, and no label."""
        self.label, self.salts, self.aborts = "default", {}, 0
        self.running = asyncio.Event()
        self.running.set()
        self.model = tiny.stock_model(self.name, self.dtype)

    async def start(self):
        app = web.Application(middlewares=[self.observe])
        routes = {"GET /health": self.health, "GET /v1/models": self.models, f"POST {self.chat_path}": self.chat}
        app.add_routes([web.route(*route.split(), handler) for route, handler in (routes | self.routes()).items()])
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port, backlog=1024).start()
        return self

    async def stop(self):
        await self.runner.cleanup()

    @web.middleware
    async def observe(self, request, handler):
        if not request.path.endswith(("completions", "/generate")):
            return await handler(request)
        self.requests.append(await request.json())
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            scripted = self.script.pop(0) if self.script else None
            await asyncio.sleep(3600 if scripted is HANG else self.delay)
            return await handler(request) if scripted is None else scripted
        finally:
            self.open -= 1

    def expect(self, body, required, optional=()):
        if wrong := (required - body.keys()) | (body.keys() - required - set(optional)):
            self.violations.append(f"missing or unknown fields: {sorted(wrong)}")

    async def health(self, _):
        return web.Response()

    async def models(self, _):
        return web.json_response({"data": [{"id": self.name, "max_model_len": self.context}]})

    async def chat(self, request):
        body = await request.json()
        self.expect(body, {"model", "messages", "max_completion_tokens"} | self.chat_required, self.chat_optional)
        if len(body["messages"][0]["content"]) > self.context:
            return error(400, f"This model's maximum context length is {self.context} tokens")
        reply = dict(self.reply(body))
        choice = {"finish_reason": reply.pop("finish_reason", "stop"), "logprobs": reply.pop("logprobs", None)}
        usage = {"prompt_tokens": 10, "completion_tokens": reply.pop("tokens", body["max_completion_tokens"])}
        if "thinking" in reply:
            reply[self.thinking_field] = reply.pop("thinking")
        return web.json_response({"choices": [choice | {"message": reply}], "usage": usage})

    @torch.no_grad()
    def raw_logprobs(self, token_ids):
        return self.model(torch.tensor([token_ids])).logits[0].float().log_softmax(-1)

    async def decode(self, prompt, limit, parameters, seed, salt):
        """The tokens, the raw log-probs at each, and the finish reason. `salts` notes which load filled each cache."""
        await self.running.wait()
        self.salts.setdefault(salt, len(self.loads))
        tokens, rows, draw, aborts = [], [], random.Random(seed), self.aborts
        while len(tokens) < limit:
            await asyncio.sleep(self.delay)
            await self.running.wait()
            if self.aborts != aborts:
                return tokens, rows, "abort"
            rows.append(self.raw_logprobs(prompt + tokens)[-1])
            best, ids = (rows[-1] / parameters["temperature"]).topk(max(parameters["top_k"], 0) or tiny.VOCABULARY)
            weights = best.softmax(-1)
            weights[weights.cumsum(-1) - weights >= parameters["top_p"]] = 0
            tokens += draw.choices(ids.tolist(), weights.tolist())
            if tokens[-1] in {tiny.END_OF_TURN, *parameters["stop_token_ids"]}:
                return tokens, rows, "stop"
        return tokens, rows, "length"

    def load(self, folder):
        tensors = {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}
        if self.keeps_head:
            self.model.lm_head.weight = torch.nn.Parameter(self.model.lm_head.weight.detach().clone())
            tensors.pop("lm_head.weight", None)
        self.model.load_state_dict(tensors, strict=False)
        self.loads.append(Path(folder).name)

    def pause(self, abort):
        self.aborts += abort
        self.running.clear()

    async def resume(self, _):
        self.running.set()
        return web.json_response({})


class FakeVllm(FakeServer):
    engine, thinking_field = "vllm", "reasoning"
    chat_required = SAMPLING | {"seed", "chat_template_kwargs", "structured_outputs"}
    logprobs_mode = "raw_logprobs"

    def routes(self):
        return {
            "POST /v1/completions": self.complete,
            "POST /pause": self.pause_route,
            "POST /resume": self.resume,
            "POST /collective_rpc": self.rpc,
            "POST /update_weight_version": self.set_label,
            "GET /weight_info": self.get_label,
        }

    async def complete(self, request):
        body = await request.json()
        if isinstance(body["prompt"], str):
            return web.json_response({"choices": [{"text": "!"}]})
        required = SAMPLING | {
            "prompt",
            "max_tokens",
            "stop_token_ids",
            "return_token_ids",
            "return_tokens_as_token_ids",
        }
        self.expect(body, required, {"seed", "cache_salt", "logprobs", "prompt_logprobs", "logprob_token_ids"})
        prompt = body["prompt"]
        if len(prompt) >= self.context or body["top_k"] < 0 or body.get("logprobs", 0) > 20:
            return error(400, "maximum context length" if len(prompt) >= self.context else "bad value")
        if set(body.get("cache_salt", "")) & set("@/\\"):
            return error(400, "Parameter 'cache_salt' must not contain '@', '/' or a backslash")
        limit = min(body["max_tokens"], self.context - len(prompt))
        tokens, rows, finish = await self.decode(prompt, limit, body, body.get("seed"), body.get("cache_salt"))
        choice = {"token_ids": tokens, "finish_reason": finish, "logprobs": None}
        if self.logprobs_mode == "processed_logprobs":
            rows = [row.where(row >= row.topk(body["top_k"] or len(row))[0][-1], -9999.0) for row in rows]
        if "logprobs" in body:
            shown = [
                [t, *(body.get("logprob_token_ids") or row.topk(body["logprobs"])[1].tolist())]
                for t, row in zip(tokens, rows, strict=True)
            ]
            tops = [
                {f"token_id:{each}": row[each].item() for each in ids} for ids, row in zip(shown, rows, strict=True)
            ]
            choice["logprobs"] = {"token_logprobs": [next(iter(top.values())) for top in tops], "top_logprobs": tops}
        if "prompt_logprobs" in body:
            pairs = zip(prompt[1:], self.raw_logprobs(prompt), strict=False)
            choice["prompt_logprobs"] = [None, *({token: {"logprob": row[token].item()}} for token, row in pairs)]
        return web.json_response({"choices": [choice]})

    async def pause_route(self, request):
        self.pause(abort=request.query.get("mode", "abort") == "abort")
        return web.json_response({})

    async def rpc(self, request):
        body = await request.json()
        if self.running.is_set() or body["method"] != "reload_weights":
            self.violations.append("weights were loaded under running requests")
        self.load(body["kwargs"]["weights_path"])
        return web.json_response({"results": [None]})

    async def set_label(self, request):
        self.label = (await request.json())["new_version"]
        return web.json_response({})

    async def get_label(self, _):
        return web.json_response({"weight_version": self.label})


class FakeSglang(FakeServer):
    engine, thinking_field, admin_key = "sglang", "reasoning_content", "admin-secret"
    chat_required, chat_optional = SAMPLING | {"seed", "chat_template_kwargs"}, frozenset({"regex", "response_format"})

    def routes(self):
        controls = ("/pause_generation", "/continue_generation", "/update_weights_from_disk", "/update_weight_version")
        reads = {"POST /generate": self.generate, "GET /model_info": self.info}
        return reads | {f"POST {path}": self.control for path in controls}

    async def generate(self, request):
        body = await request.json()
        optional = {"cache_salt", "logprob_start_len", "token_ids_logprob"}
        self.expect(body, {"input_ids", "sampling_params", "return_logprob"}, optional)
        prompt, parameters = body["input_ids"], body["sampling_params"]
        self.expect(parameters, SAMPLING | {"max_new_tokens", "stop_token_ids"}, {"sampling_seed"})
        if parameters["top_k"] == 0:
            return error(400, "top_k must be -1 or at least 1")
        if len(prompt) + parameters["max_new_tokens"] > self.context:
            return error(400, "Requested token count exceeds the model's maximum context length")
        seed, salt = parameters.get("sampling_seed"), body.get("cache_salt")
        tokens, rows, finish = await self.decode(prompt, parameters["max_new_tokens"], parameters, seed, salt)
        rows = [(row / parameters["temperature"]).log_softmax(-1) for row in rows]
        meta = {"finish_reason": {"type": finish}}
        meta["output_token_logprobs"] = [[row[t].item(), t, None] for t, row in zip(tokens, rows, strict=True)]
        if body.get("logprob_start_len") == 0:
            pairs = zip(prompt[1:], self.raw_logprobs(prompt), strict=False)
            meta["input_token_logprobs"] = [[None, prompt[0], None], *([row[t].item(), t, None] for t, row in pairs)]
        if wanted := body.get("token_ids_logprob"):
            meta["output_token_ids_logprobs"] = [[[row[t].item(), t, None] for t in wanted] for row in rows]
        return web.json_response({"output_ids": tokens, "meta_info": meta})

    async def control(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.admin_key}":
            return web.json_response({"error": "Forbidden"}, status=403)
        body = await request.json()
        if request.path == "/pause_generation":
            self.pause(abort=body.get("mode", "abort") == "abort")
        elif request.path == "/continue_generation":
            self.running.set()
        elif request.path == "/update_weight_version":
            self.label = body["new_version"]
            self.aborts += body.get("abort_all_requests", True)
        else:
            self.load(body["model_path"])
            if self.open and body.get("flush_cache", True):
                return web.json_response({"success": False, "message": "Cache not flushed"}, status=400)
        return web.json_response({"success": True})

    async def info(self, _):
        return web.json_response({"weight_version": self.label})


class FakeApi(FakeServer):
    engine, chat_path, thinking_field = "openai", "/chat/completions", "reasoning"
    chat_optional = frozenset({"temperature", "top_p", "seed", "response_format", "logprobs", "top_logprobs", "tier"})

    def routes(self):
        return {}


def well_formed(body):
    """A reply that fits whichever of the judge's and tutor's forms the request has."""
    text = json.dumps(body)
    if "flawed" in text:
        return {"content": NO}
    return {"content": f"Fine.\nScore: {len(text) % 101}"}

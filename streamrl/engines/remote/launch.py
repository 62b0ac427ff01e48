"""The command line of each server that streamrl starts."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from streamrl import thinking
from streamrl.config import MODEL_ROLES, Config, ModelConfig
from streamrl.errors import FatalError
from streamrl.limits import context_needed
from streamrl.tokenizer import load_tokenizer

HOOKS = Path(__file__).with_name("hooks")
# Where the hooks look for the key.
SERVER_KEY = "STREAMRL_SERVER_KEY"


@dataclass(frozen=True)
class Launch:
    role: str
    replica: int
    settings: ModelConfig
    frozen: bool = False
    """A policy that is only asked questions is served as the other roles are."""

    @property
    def takes_weights(self) -> bool:
        return self.role == "policy" and not self.frozen

    @property
    def port(self) -> int:
        return self.settings.port + self.replica

    @property
    def gpus(self) -> list[int]:
        device = self.settings.devices[self.replica]
        return [int(index) for index in (device.partition(":")[2] or "0").split("+")] if "cuda" in device else []

    @property
    def on_cpu(self) -> bool:
        return self.settings.devices[self.replica] == "cpu"


def launches(config: Config, *, frozen: bool = False) -> list[Launch]:
    """The servers that no URL names. Roles with the same port share them."""
    found: dict[int, Launch] = {}
    for role in MODEL_ROLES:
        settings: ModelConfig = getattr(config, role)
        if settings.starts_servers:
            for replica in range(len(settings.server_urls)):
                found.setdefault(settings.port + replica, Launch(role, replica, settings, frozen))
    return list(found.values())


def server_program(config: Config, engine: str) -> Path:
    return Path(getattr(config.servers, engine), "bin", "vllm" if engine == "vllm" else "python").absolute()


def server_command(config: Config, launch: Launch, model: str, host: str) -> tuple[list[str], dict[str, str]]:
    """The arguments, and what to add to the environment. `model` is the name or folder to load."""
    settings, tokenizer = launch.settings, load_tokenizer(launch.settings.model)
    sharers = [role for role in MODEL_ROLES if getattr(config, role).server_urls == settings.server_urls]
    context = str(min(max(context_needed(config, role) for role in sharers), tokenizer.context))
    command = [str(server_program(config, settings.engine))]
    # The servers' own internal sockets stay on loopback too.
    environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(HOOKS), os.environ.get("PYTHONPATH"))))
    if launch.on_cpu:
        environment["OMP_WAIT_POLICY"] = "PASSIVE"

    # Forms are held by llguidance, since xgrammar is slow on bounded patterns. Free white space lets a reply run on.
    if settings.engine == "vllm":
        command += ["serve", model, "--max-model-len", context, "--generation-config", "vllm"]
        command += ["--tensor-parallel-size", str(len(launch.gpus) or 1), "--disable-uvicorn-access-log"]
        command += ["--middleware", "streamrl_vllm_guard.RequireKey"]
        environment |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
        if launch.takes_weights:
            environment["VLLM_SERVER_DEV_MODE"] = "1"
        else:
            command += [
                "--structured-outputs-config",
                json.dumps({"backend": "guidance", "disable_any_whitespace": True}),
            ]
        if launch.on_cpu:
            command += ["--enforce-eager"]
            environment |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    else:
        command += ["-P", "-m", "streamrl_sglang", "--model-path", model, "--context-length", context]
        command += [
            "--tp-size",
            str(len(launch.gpus) or 1),
            "--sampling-defaults",
            "openai",
            "--log-level-http",
            "warning",
        ]
        if not launch.takes_weights:
            command += ["--grammar-backend", "llguidance", "--constrained-json-disable-any-whitespace"]
        environment["SGLANG_HOST_IP"] = "127.0.0.1"
        if launch.on_cpu:
            command += ["--device", "cpu", "--attention-backend", "torch_native", "--disable-overlap-schedule"]
            command += ["--max-total-tokens", str(settings.cache_tokens), "--sleep-on-idle"]
            environment["SGLANG_USE_CPU_ENGINE"] = "1"

    command += ["--served-model-name", settings.model, "--host", host, "--port", str(launch.port)]
    command += ["--dtype", "float32" if launch.on_cpu else "bfloat16"]
    if not launch.takes_weights and tokenizer.backend.token_to_id(thinking.CLOSE) is not None:
        # Without a parser, a reply's form would bind from the first token and leave no room to think.
        command += ["--reasoning-parser", "qwen3"]
    if launch.gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = dict(enumerate(visible.split(","))) if visible else {index: str(index) for index in launch.gpus}
        if missing := set(launch.gpus) - names.keys():
            raise FatalError(f"{launch.role}.device names GPU {min(missing)}, which CUDA_VISIBLE_DEVICES leaves out")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names[index] for index in launch.gpus)
    return command + list(settings.server_args), environment

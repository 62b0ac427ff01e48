"""One model at a time, outside any run, with its servers started for as long as it is needed."""

import json
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

from msgspec.structs import asdict

from streamrl.cli import serving
from streamrl.config import AdvisorConfig, Config
from streamrl.config_files import load_config
from streamrl.engines.base import Advisor
from streamrl.engines.pool import Engines, free_memory
from streamrl.hub import model_folder

SERVER_SETTINGS = ("model", "engine", "device", "port", "server_args", "api_key_env", "max_tokens")
# A server's context is made to hold a prompt this long beside the longest reply, where the model allows it.
PROMPT_TOKENS = 32768


async def require_judge(config: Config) -> None:
    """Before hours are spent on answers that a mistyped judge would leave unmarked."""
    await serving.check_servers(Config(judge=config.judge, servers=config.servers))
    if config.judge.engine != "openai":
        model_folder(config.judge.model, weights=False)


async def with_model(config: Config, role: str, folder: Path, work: Callable[[Advisor], Awaitable[None]]) -> None:
    """The policy too is opened and served as a judge is: frozen, and answering in text. Logs go under `folder`."""
    settings = config.judge if role == "judge" else AdvisorConfig(**asdict(config.policy))

    async def opened() -> None:
        async with aclosing(Engines()) as engines:
            await work(await engines.advisor(settings))

    await serving.check_servers(Config(**{role: getattr(config, role)}, servers=config.servers))
    if settings.starts_servers:
        values = {f"judge.{name}": getattr(settings, name) for name in SERVER_SETTINGS}
        values |= {f"servers.{name}": value for name, value in asdict(config.servers).items()}
        values |= {"sampling.max_tokens": config.sampling.max_tokens, "data.max_prompt_tokens": PROMPT_TOKENS}
        values |= {"run.dir": str(folder), "data.path": "unread", "policy.model": settings.model, "train.device": "cpu"}
        overrides = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
        await serving.with_servers(load_config("", overrides), "", overrides, opened())
    else:
        await opened()
    free_memory()

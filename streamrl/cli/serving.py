"""`streamrl serve`, and the inference servers that other commands start for themselves."""

import asyncio
import os
import secrets
import shlex
import shutil
import sys
from collections.abc import Coroutine, Sequence
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock
from tenacity import retry, retry_if_exception_type, wait_fixed

from streamrl.cli.processes import is_listening, keep_running
from streamrl.concurrency import all_of, first_of
from streamrl.config import MODEL_ROLES, Config, ModelConfig
from streamrl.config_files import load_config
from streamrl.engines.pool import token_servers
from streamrl.engines.remote.launch import SERVER_KEY, Launch, launches, server_command, server_program
from streamrl.engines.remote.sampler import release
from streamrl.engines.remote.server import Server, ServerDownError, key_of
from streamrl.errors import BadReplyError, FatalError, TryAgainError
from streamrl.hub import model_folder
from streamrl.limits import MARGIN_TOKENS, context_needed
from streamrl.run_folder import RunFolder
from streamrl.seeds import digest
from streamrl.tokenizer import load_tokenizer

T = TypeVar("T")


def serve(
    role: str, source: str, overrides: Sequence[str], replica: int, host: str, *, only_print: bool, only_wait: bool
) -> None:
    config = load_config(source, overrides)
    settings: ModelConfig = getattr(config, role)
    if settings.engine not in ("vllm", "sglang"):
        raise FatalError(f"{role}.engine is {settings.engine}, which has no server to start; use vllm or sglang")
    if replica > len(settings.devices):
        raise FatalError(f"{role}.device is {settings.device}, which has no replica {replica}")
    launch = Launch(role, replica - 1, settings)
    if only_wait:
        asyncio.run(_until_generating(config, [launch]))
    elif only_print:
        command, environment = server_command(config, launch, _model_to_load(config, launch), host)
        print(shlex.join(["env", *(f"{name}={value}" for name, value in environment.items()), *command]))
    else:
        _check_installed(config, settings.engine)
        if not key_of(settings):
            raise FatalError(f"a server needs a key; set {settings.key_variable} for it and for whatever calls it")
        command, environment = _server_process(config, launch, host)
        sys.stdout.flush()
        os.execve(command[0], command, os.environ | environment)


def _server_process(config: Config, launch: Launch, host: str = "127.0.0.1") -> tuple[list[str], dict[str, str]]:
    command, environment = server_command(config, launch, _model_to_load(config, launch), host)
    # The servers call compilers that are installed beside them.
    path = str(Path(command[0]).parent) + os.pathsep + os.environ.get("PATH", "")
    return command, environment | {SERVER_KEY: key_of(launch.settings), "PATH": path}


async def check_servers(config: Config) -> None:
    """Before anything is loaded: named servers answer, and the others can be started."""
    for role in MODEL_ROLES:
        settings: ModelConfig = getattr(config, role)
        if settings.engine != "local" and settings.urls:
            problems = await all_of(*(_why_down(url, settings) for url in settings.server_urls))
            if all(problems):
                raise TryAgainError(f"{problems[0]}; start it, or correct {role}.urls")
    for launch in launches(config):
        _check_installed(config, launch.settings.engine)
        # A server that is there already may be another run's, whose weights must not be replaced.
        if is_listening(launch.port):
            raise FatalError(
                f"port {launch.port} is in use; change {launch.role}.port, or name it in {launch.role}.urls"
            )


async def with_servers(config: Config, work: Coroutine[Any, Any, T], *, frozen: bool = False) -> T:
    """Start the servers that no URL names, do `work` once they are up, and restart any that dies meanwhile."""
    if not (planned := launches(config, frozen=frozen)):
        return await work
    # Loopback is open to every user of the machine.
    for launch in planned:
        os.environ[launch.settings.key_variable] = key_of(launch.settings) or secrets.token_hex(16)
    logs = RunFolder(config.run.dir).logs

    async def work_once_ready() -> T:
        await _until_generating(config, planned)
        return await work

    print(f"Starting {len(planned)} inference servers; their logs are in {logs}", file=sys.stderr)
    with closing(work):
        processes = [await asyncio.to_thread(_server_process, config, launch) for launch in planned]
        supervised: list[Coroutine[Any, Any, Any]] = [
            keep_running(*process, logs / f"{launch.role}-server-{launch.replica + 1}.log", may_finish=False)
            for launch, process in zip(planned, processes, strict=True)
        ]
        return await first_of(work_once_ready(), *supervised)


async def _until_generating(config: Config, planned: Sequence[Launch]) -> None:
    """A health route can be green on a server whose engine is dead."""

    @retry(retry=retry_if_exception_type(ServerDownError), wait=wait_fixed(1))
    async def generate(launch: Launch) -> None:
        async with aclosing(Server(f"http://127.0.0.1:{launch.port}", launch.settings)) as server:
            await server.request(
                "POST", "/v1/completions", {"model": launch.settings.model, "prompt": "Hi", "max_tokens": 1}
            )

    try:
        await asyncio.wait_for(all_of(*map(generate, planned)), config.servers.start_seconds)
    except TimeoutError:
        raise FatalError("a server generated no token within servers.start_seconds; see its log") from None


async def _context_limit(settings: ModelConfig) -> int:
    """The shortest context of the model and its servers."""
    limits = [load_tokenizer(settings.model).context]
    for server in token_servers(settings):
        async with aclosing(server):
            limits.append((await server.card()).max_model_len)
    return min(limits)


async def check_context(config: Config, role: str) -> str:
    settings: ModelConfig = getattr(config, role)
    if settings.engine == "openai":
        return "not checked, since the API does not state its limit"
    needed, limit = context_needed(config, role), await _context_limit(settings)
    detail = f"the {role}'s worst case needs {needed} tokens, and the limit is {limit}"
    if needed - MARGIN_TOKENS > limit:
        lower = "data.max_prompt_tokens or sampling.max_tokens" + ("" if role == "policy" else f" or {role}.max_tokens")
        raise FatalError(f"{detail}; raise the server's context, or lower {lower}")
    return detail


async def release_servers(config: Config, run_id: str) -> None:
    for server in token_servers(config.policy):
        async with aclosing(server):
            await release(server, run_id)


def _check_installed(config: Config, engine: str) -> None:
    if not (program := server_program(config, engine)).exists():
        raise FatalError(f"{engine} is not installed: there is no {program}; install it there, or set servers.{engine}")


async def _why_down(url: str, settings: ModelConfig) -> str | None:
    is_api = settings.engine == "openai"
    async with aclosing(Server(url, settings)) as server:
        try:
            await server.request("GET", "/models" if is_api else "/v1/models")
        except ServerDownError as error:
            return None if is_api and "cannot reach" not in str(error) else str(error)
        except (FatalError, BadReplyError):
            # It is there. Not every API lists its models, and a real call says better what is wrong.
            return None
    return None


def _model_to_load(config: Config, launch: Launch) -> str:
    """vLLM's reload keeps the old output head of a model that it started as tied, so it is given an untied copy."""
    if not launch.takes_weights or launch.settings.engine != "vllm":
        return launch.settings.model
    base = model_folder(config.policy.model, weights=True)
    if msgspec.json.decode((base / "config.json").read_bytes()).get("tie_word_embeddings") is False:
        return config.policy.model
    folder = RunFolder(config.run.dir)
    folder.create()
    copy = folder.path / f"untied-{digest(str(base))}"
    with FileLock(folder.locks / "untied.lock"):
        if not copy.exists():
            from streamrl.modeling.weights import write_untied

            draft = copy.with_suffix(".new")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            write_untied(draft, base)
            draft.rename(copy)
    return str(copy)

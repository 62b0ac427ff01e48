"""Models outside any run. Their servers are started for as long as they are needed, and no reply is bought twice."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import aclosing, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from streamrl.cli.bars import progress_bar
from streamrl.concurrency import for_each
from streamrl.config import MODEL_ROLES, Config
from streamrl.engines.base import Advisor
from streamrl.engines.memo import Memo, NotRememberedError
from streamrl.errors import BadReplyError, ContextOverflowError

if TYPE_CHECKING:
    from streamrl.engines.pool import Engines

T = TypeVar("T")


class Reply(msgspec.Struct, Generic[T], frozen=True, omit_defaults=True):
    """What a model gave for one row; or nothing, and why."""

    id: str
    value: T | None = None
    failure: str | None = None


async def require_judge(config: Config) -> None:
    """Before hours are spent on answers that a mistyped judge would leave unmarked."""
    from streamrl.cli import serving
    from streamrl.hub import model_folder

    await serving.check_servers(_only(["judge"], config))
    if config.judge.engine != "openai":
        model_folder(config.judge.model, weights=False)


async def with_models(roles: Collection[str], config: Config, work: Callable[["Engines"], Awaitable[T]]) -> T:
    """The policy too is served as a judge is: frozen, and answering in text. Servers' logs go under `run.dir`."""
    # A command whose replies are all kept never needs these, and they are slow to import.
    from streamrl.cli import serving
    from streamrl.engines.pool import Engines, free_memory

    async def opened() -> T:
        async with aclosing(Engines()) as engines:
            return await work(engines)

    await serving.check_servers(served := _only(roles, config))
    result = await serving.with_servers(served, opened(), frozen=True)
    free_memory()
    return result


async def with_memo(role: str, config: Config, file: Path | None, work: Callable[[Memo], Awaitable[T]]) -> T:
    """From the replies in `file` if they are enough, and else with the role's model."""
    settings = getattr(config, role)

    async def attempt(engines: "Engines | None") -> T:
        with closing(Memo(file, settings, await engines.advisor(settings) if engines else None)) as memo:
            return await work(memo)

    with suppress(NotRememberedError):
        return await attempt(None)
    return await with_models([role], config, attempt)


async def ask_each(
    role: str, config: Config, file: Path, title: str, calls: Mapping[str, Callable[[Advisor], Awaitable[T]]]
) -> list[Reply[T]]:
    """Each call's outcome, in order."""

    async def work(memo: Memo) -> list[Reply[T]]:
        replies: dict[str, Reply[T]] = {}

        async def call(key: str) -> None:
            try:
                replies[key] = Reply(key, await calls[key](memo))
            except (BadReplyError, ContextOverflowError) as error:
                replies[key] = Reply(key, failure=str(error))

        with progress_bar(title) as bar:
            await for_each(list(calls), call, getattr(config, role).jobs, config.run.job_seconds, bar)
        return [replies[key] for key in calls]

    return await with_memo(role, config, file, work)


def _only(roles: Collection[str], config: Config) -> Config:
    """A local engine loads nothing until it is asked."""
    idle = {role: replace(getattr(config, role), engine="local", urls=()) for role in MODEL_ROLES if role not in roles}
    return replace(config, **idle)

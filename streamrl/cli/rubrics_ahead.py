"""`streamrl rubrics`: a data file whose prompts all have rubrics, so that runs share them."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import structlog
from msgspec.structs import replace

from streamrl.cli.frozen_models import ask_each
from streamrl.cli.terminal import say
from streamrl.config import Config
from streamrl.config_files import load_config
from streamrl.data.configured import heldout_prompts, training_prompts
from streamrl.data.forms import to_prompt, to_row
from streamrl.data.rows import place, read_rows
from streamrl.data.writing import require_jsonl, write_rows
from streamrl.engines.base import Advisor
from streamrl.engines.memo import MEMO_FILE
from streamrl.errors import FatalError
from streamrl.prompts import Prompt
from streamrl.rewards.writing import write_rubric
from streamrl.run_folder import alone_in
from streamrl.seeds import derive_seed
from streamrl.templating import load_templates

log = structlog.get_logger()


async def make_rubrics(source: str, overrides: Sequence[str], out: Path, *, heldout: bool) -> None:
    config = load_config(source, overrides)
    key, data = ("data.heldout", config.data.heldout) if heldout else ("data.path", config.data.path)
    if not data:
        raise FatalError(f"{key} is not set")
    require_jsonl(out)
    if str(out.resolve()) in (config.data.path, config.data.heldout):
        raise FatalError(f"{out} is a file that the config reads; choose a new name")
    held = await asyncio.to_thread(heldout_prompts, config)
    chosen = held if heldout else training_prompts(config, held)
    prompts = await asyncio.to_thread(lambda: {prompt.id: prompt for prompt in chosen})

    memo, lock = out.with_suffix(f".{MEMO_FILE}"), out.with_suffix(".lock")
    with alone_in(out, lock):
        try:
            if out.exists():
                _take_up(out, prompts)
            missing = [prompt for prompt in prompts.values() if not prompt.rubric]
            prompts |= {prompt.id: prompt for prompt in await _write(config, missing, memo)}
            write_rows(out, map(to_row, prompts.values()))
            memo.unlink()
        finally:
            lock.unlink(missing_ok=True)

    failed = sum(not prompt.rubric for prompt in prompts.values())
    say(f"{out} has {len(prompts):,} prompts, and {len(missing) - failed:,} of their rubrics are new.")
    if failed:
        raise FatalError(
            f"{failed:,} prompts have no rubric yet; raise writer.attempts or writer.max_tokens, and run this again"
        )
    say(f"Train with --set {key}={out}")


def _take_up(file: Path, prompts: dict[str, Prompt]) -> None:
    """Reuse an earlier attempt's rubrics. A file with anything else in it is never written over."""
    for line, row in read_rows(str(file)):
        try:
            earlier = to_prompt(row)
        except ValueError as error:
            raise FatalError(f"{place(str(file), line)}: {error}") from None
        wanted = prompts.get(earlier.id)
        if not wanted or wanted.messages != earlier.messages or row.keys() - to_row(earlier).keys():
            raise FatalError(f"{place(str(file), line)} is not from this config's prompts; choose a new name")
        if not wanted.rubric:
            prompts[earlier.id] = earlier


async def _write(config: Config, missing: Sequence[Prompt], memo: Path) -> list[Prompt]:
    template = load_templates(config.run.templates)["rubric"]

    async def write(prompt: Prompt, advisor: Advisor) -> Prompt:
        seed = derive_seed(config.run.seed, "rubric", prompt.id)
        return replace(prompt, rubric=await write_rubric(advisor, config, template, prompt.messages, seed))

    replies = await ask_each("writer", config, memo, "writing rubrics", {p.id: partial(write, p) for p in missing})
    for reply in replies:
        if reply.failure:
            log.warning("no rubric", prompt=reply.id, reason=reply.failure)
    return [reply.value for reply in replies if reply.value]

"""`streamrl rubrics`: a data file whose prompts all have rubrics, so that runs share them."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path

import structlog
from msgspec.structs import replace

from streamrl.cli import serving
from streamrl.cli.bars import progress_bar
from streamrl.cli.terminal import say
from streamrl.concurrency import for_each
from streamrl.config import Config
from streamrl.config_files import load_config
from streamrl.data.configured import heldout_prompts, training_prompts
from streamrl.data.forms import to_prompt, to_row
from streamrl.data.rows import place, read_rows
from streamrl.data.writing import json_line, require_jsonl, write_rows
from streamrl.engines.pool import Engines
from streamrl.errors import BadReplyError, ContextOverflowError, FatalError
from streamrl.prompts import Prompt
from streamrl.run_folder import alone_in
from streamrl.seeds import derive_seed
from streamrl.templating import load_templates
from streamrl.tutoring.tutor import Tutor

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

    with _journal(out) as journal:
        for file in filter(Path.exists, (out, journal)):
            _take_up(file, prompts)
        if missing := [prompt for prompt in prompts.values() if not prompt.rubric]:
            await serving.with_servers_of(
                ["writer"], config, source, overrides, _write(config, missing, prompts, journal)
            )
        write_rows(out, map(to_row, prompts.values()))
        journal.unlink()

    failed = sum(not prompt.rubric for prompt in prompts.values())
    say(f"{out} has {len(prompts):,} prompts, and {len(missing) - failed:,} of their rubrics are new.")
    if failed:
        raise FatalError(
            f"{failed:,} prompts have no rubric yet; raise writer.attempts or writer.max_tokens, and run this again"
        )
    say(f"Train with --set {key}={out}")


@contextmanager
def _journal(out: Path) -> Iterator[Path]:
    """The file to which each rubric is added as soon as it is paid for."""
    journal, lock = out.with_suffix(".partial.jsonl"), out.with_suffix(".lock")
    with alone_in(out, lock):
        journal.touch()
        # A crash may have left half a line.
        os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
        try:
            yield journal
        finally:
            if journal.exists() and not journal.stat().st_size:
                journal.unlink()
            lock.unlink(missing_ok=True)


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


async def _write(config: Config, missing: Sequence[Prompt], prompts: dict[str, Prompt], journal: Path) -> None:
    async def write(prompt: Prompt) -> None:
        try:
            rubric = await tutor.write_rubric(prompt.messages, derive_seed(config.run.seed, "rubric", prompt.id))
        except (BadReplyError, ContextOverflowError) as error:
            log.warning("no rubric", prompt=prompt.id, reason=str(error))
            return
        prompts[prompt.id] = replace(prompt, rubric=rubric)
        with journal.open("ab") as file:
            file.write(json_line(to_row(prompts[prompt.id])))

    async with aclosing(Engines()) as engines:
        tutor = Tutor(config, load_templates(config.run.templates), engines)
        with progress_bar("writing rubrics") as bar:
            await for_each(missing, write, config.writer.jobs, config.run.job_seconds, bar)

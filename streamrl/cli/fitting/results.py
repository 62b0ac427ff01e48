"""What a command says when it has finished."""

import json
import sys
from collections.abc import Coroutine
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import msgspec

from streamrl.cli.tables import print_table
from streamrl.cli.terminal import number, print_json, say
from streamrl.fitting.folder import claimed


class Result(msgspec.Struct, frozen=True):
    rows: dict[str, int]
    """How many went to each use."""
    figures: dict[str, dict[str, float | None]]
    """On the held-out rows, by stage."""
    settings: dict[str, str | bool]
    """What a config says to use the model."""


async def report(work: Coroutine[Any, Any, Result], folder: Path, as_json: bool) -> None:
    try:
        with claimed(folder), redirect_stdout(sys.stderr if as_json else sys.stdout):
            result = await work
            (folder / "result.json").write_bytes(msgspec.json.format(msgspec.json.encode(result)))
    finally:
        work.close()
    if as_json:
        print_json(result)
        return
    say("\nRows: " + ", ".join(f"{count:,} {_in_words(use)}" for use, count in result.rows.items()), "bold")
    names = [_in_words(name) for name in next(iter(result.figures.values()), ())]
    rows = [
        [stage, *(number(each, "d" if isinstance(each, int) else ".3f") for each in figures.values())]
        for stage, figures in result.figures.items()
    ]
    print_table("On the held-out rows", ["", *names], rows)
    say("To use the model, set:")
    for key, value in result.settings.items():
        say(f"  {key} = {json.dumps(value, ensure_ascii=False)}")


def _in_words(key: str) -> str:
    return " ".join(word.upper() if word in ("f1", "sft", "grpo") else word for word in key.split("_"))

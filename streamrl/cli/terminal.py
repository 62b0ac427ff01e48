"""Writing to the terminal. Users' and models' text is never read as markup or as escape codes."""

import logging
import os
import re
import sys
from typing import Any, NoReturn

import msgspec
import structlog
from rich.console import Console

console = Console(markup=False, emoji=False, highlight=False)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def one_line(text: str, limit: int = 200) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def say(text: str = "", style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def print_json(value: Any) -> None:
    print(msgspec.json.format(msgspec.json.encode(value).decode()))


def number(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None else format(value, form)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def configure_logging(level: int = logging.WARNING) -> None:
    # It warns, in plain text, each time that a TLS connection closes.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    readable = structlog.dev.ConsoleRenderer(colors=False, pad_level=False, repr_native_str=True)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%Y-%m-%dT%H:%M:%SZ"),
            structlog.processors.JSONRenderer() if os.environ.get("STREAMRL_LOG") == "json" else readable,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        # Looked up for each line, since the progress bar swaps stderr while it is shown.
        logger_factory=lambda: structlog.PrintLogger(sys.stderr),
    )


def exit_now(code: int, message: str) -> NoReturn:
    """Does not wait for a thread in the middle of a training step: a run is safe to stop at any moment."""
    print(one_line(message, 2000), file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(code)

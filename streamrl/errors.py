"""Failures, sorted by what should happen next."""

import os
from collections.abc import Iterable
from difflib import get_close_matches

FATAL_EXIT_CODE = 2


class FatalError(Exception):
    """Retrying cannot help. The message is one line that says what to change."""

    exit_code = FATAL_EXIT_CODE


class TryAgainError(FatalError):
    """Such as a server that is away at start-up. Its own exit code tells a supervisor that a later start may work."""

    exit_code = os.EX_TEMPFAIL


class RunFailedError(FatalError):
    """No worker can make progress, so all of them stop."""


class BadReplyError(Exception):
    """A model's reply is unusable. Asking again may help."""


class CutOffError(BadReplyError):
    """A reply hit its token limit. `answer` is what it had, without the thinking."""

    def __init__(self, message: str, answer: str) -> None:
        super().__init__(message)
        self.answer = answer


class ContextOverflowError(Exception):
    """One request does not fit the model's window. Nothing is cut, and nothing is retried."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = get_close_matches(wrong, names, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(names)}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

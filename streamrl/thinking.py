"""Separating a model's answer from its thinking."""

OPEN = "<think>"
CLOSE = "</think>"


def strip_thinking(text: str, *, opened: bool = False) -> str:
    """The answer in `text`; empty if the thinking never ends. `opened` says that the prompt began the block."""
    _, closed, answer = text.rpartition(CLOSE)
    answer = answer.strip()
    still_thinking = (opened and not closed) or answer.startswith(OPEN)
    return "" if still_thinking else answer

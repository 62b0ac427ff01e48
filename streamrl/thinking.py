"""Separating a model's answer from its thinking."""

OPEN = "<think>"
CLOSE = "</think>"


def strip_thinking(text: str, *, opened: bool = False) -> str:
    """The answer in `text`; empty if the thinking never ends. `opened` says that the prompt began the block.

    A tag later in the answer is part of the answer, or a policy could hide text from its judge behind one.
    """
    while opened or text.lstrip().startswith(OPEN):
        text, opened = text.partition(CLOSE)[2], False
    return text.strip()

"""Prompts in and out: `rows` reads a source, `forms` makes a prompt of a row, and `selection` chooses among them."""

from streamrl.data.rows import file_digest
from streamrl.data.selection import Fits, Rules, import_prompts
from streamrl.prompts import Prompt

__all__ = ["file_digest", "read_prompts", "select_prompts"]


def read_prompts(source: str) -> dict[int, Prompt]:
    """All of a source's prompts, by line number."""
    return dict(import_prompts(source, Rules()))


def select_prompts(source: str, fits: Fits, limit: int | None, seed: int) -> list[Prompt]:
    """The prompts that fit, or a seeded sample of `limit` of them, in the source's order."""
    return [prompt for _, prompt in import_prompts(source, Rules(fits, limit, seed))]

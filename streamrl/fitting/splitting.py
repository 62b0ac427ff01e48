"""Setting rows aside, by prompt."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from streamrl.data.selection import what_is_asked
from streamrl.errors import FatalError
from streamrl.prompts import Conversation, as_text
from streamrl.seeds import derive_seed


class Prompted(Protocol):
    @property
    def messages(self) -> Conversation: ...


P = TypeVar("P", bound=Prompted)


def set_aside(rows: Sequence[P], share: float, seed: int, purpose: str) -> tuple[list[P], list[P]]:
    """The rest, and the rows of a seeded share of the prompts. Neither is empty, and no prompt is in both."""
    if not 0 < share < 1:
        raise FatalError(f"--{purpose} is a share of the prompts, above 0 and below 1, not {share}")
    # Rows are one prompt by the rule that keeps a run's held-out prompts out of its training, and share a draw.
    asked, lowest = [what_is_asked(row.messages) for row in rows], dict[bytes, int]()
    for key, row in zip(asked, rows, strict=True):
        draw = derive_seed(seed, purpose, *as_text(row.messages).casefold().split())
        lowest[key] = min(draw, lowest.get(key, draw))
    draws, prompts = [lowest[key] for key in asked], sorted(set(lowest.values()))
    if len(prompts) < 2:
        raise FatalError(f"there are too few different prompts to set any aside for --{purpose}; add rows")
    cut = prompts[min(max(round(share * len(prompts)), 1), len(prompts) - 1)]
    drawn = list(zip(rows, draws, strict=True))
    return [row for row, draw in drawn if draw >= cut], [row for row, draw in drawn if draw < cut]

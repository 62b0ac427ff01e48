"""The settings of supervised fine-tuning."""

import math

import msgspec

from streamrl.errors import FatalError


class Recipe(msgspec.Struct, frozen=True):
    """The defaults are those of the distillation baseline in "LLM-as-a-Tutor"."""

    epochs: int = 3
    batch: int = 16
    learning_rate: float = 1e-5

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate < math.inf:
            raise FatalError(f"--learning-rate must be a number above 0, not {self.learning_rate}")

"""The prompts that a config names."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from streamrl.config import Config
from streamrl.data.selection import Fits, Rules, import_prompts
from streamrl.prompts import Conversation, Prompt, Turn

# Unicode normalisation can make this many bytes of one that is not ASCII.
NORMALISED_GROWTH = 3


def heldout_prompts(config: Config) -> list[Prompt]:
    if not config.data.heldout:
        return []
    rules = replace(training_rules(config, ()), limit=None)
    return [prompt for _, prompt in import_prompts(config.data.heldout, rules)]


def training_prompts(config: Config, heldout: Sequence[Prompt]) -> Iterator[Prompt]:
    return (prompt for _, prompt in import_prompts(config.data.path, training_rules(config, heldout)))


def training_rules(config: Config, heldout: Sequence[Prompt]) -> Rules:
    data = config.data
    return Rules(_fits(config), data.limit, config.run.seed, () if data.keep_overlap else heldout, data.skip_bad_rows)


def _fits(config: Config) -> Fits:
    """`prompt_fits`, with no tokenizing of a prompt that would fit at one token a byte. With no model, all fit."""
    if not config.policy.model:
        return Rules.fits
    # Counting tokens takes transformers, which is slow to import.
    from streamrl.limits import prompt_fits, prompt_limit
    from streamrl.tokenizer import load_tokenizer

    tokenizer, limit = load_tokenizer(config.policy.model), prompt_limit(config)

    @lru_cache(maxsize=1024)
    def frame_tokens(*roles: Any) -> int:
        return len(tokenizer.encode_chat(tuple(Turn(role, "x") for role in roles), think=config.policy.thinking))

    def fits(messages: Conversation) -> bool:
        text = "".join(turn.content for turn in messages)
        plain = len(text.encode("ascii", "ignore"))
        most = plain + NORMALISED_GROWTH * (len(text.encode()) - plain)
        return frame_tokens(*[turn.role for turn in messages]) + most <= limit or prompt_fits(config, messages)

    return fits

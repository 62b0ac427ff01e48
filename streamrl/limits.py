"""How long prompts may be, and how much context each role then needs."""

from streamrl.config import AdvisorConfig, Config
from streamrl.prompts import Conversation, Turn
from streamrl.templating import load_templates, templates_in_use
from streamrl.tokenizer import load_tokenizer

CRITERION_TOKENS = 256
# SGLang keeps a few tokens of its context for itself.
MARGIN_TOKENS = 8


def prompt_limit(config: Config) -> int:
    """`data.max_prompt_tokens`, or less where the longest rollout would not fit the policy's window."""
    return min(config.data.max_prompt_tokens, load_tokenizer(config.policy.model).context - config.sampling.max_tokens)


def prompt_fits(config: Config, messages: Conversation) -> bool:
    tokens = load_tokenizer(config.policy.model).encode_chat(messages, think=config.policy.thinking)
    return len(tokens) <= prompt_limit(config)


def context_needed(config: Config, role: str) -> int:
    """For the worst case. Prompt and responses are counted in the policy's tokens."""
    prompt, response = prompt_limit(config), config.sampling.max_tokens
    if role == "policy":
        return prompt + response + MARGIN_TOKENS
    settings: AdvisorConfig = getattr(config, role)
    uses, responses, criteria = {
        "judge": (["judge"], 1, 4 if config.judge.kind == "verifier" else 1),
        "tutor": (
            ["examine", "edit", "domain", "retry"],
            2,
            4 if config.tutor.edit in ("rubric", "append_checked") else 1,
        ),
        "writer": (["rubric"], 0, 1),
    }[role]
    templates, names = load_templates(config.run.templates), templates_in_use(config)
    used = [templates[names[use]] for use in uses if use in names]
    text = "".join(each.render(**dict.fromkeys(each.variables, "")) for each in used)
    frame = len(load_tokenizer(settings.model).encode_chat((Turn("user", text),), think=False)) + MARGIN_TOKENS
    reply = 1 if role == "judge" and config.judge.kind == "logit" else settings.max_tokens
    return frame + prompt + responses * response + criteria * CRITERION_TOKENS + reply

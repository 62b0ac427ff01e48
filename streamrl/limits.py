"""How long prompts may be, and how much context each role then needs."""

from streamrl.config import Config, ModelConfig
from streamrl.prompts import Conversation
from streamrl.templating import load_templates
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
    if role == "judge":
        reply = 1 if config.judge.kind == "logit" else config.judge.max_tokens
        return (
            _template_tokens(config, config.judge, f"judge_{config.judge.kind}")
            + prompt
            + response
            + CRITERION_TOKENS
            + reply
        )
    template = max(_template_tokens(config, config.tutor, name) for name in ("examine", "rubric"))
    return template + prompt + 2 * response + CRITERION_TOKENS + config.tutor.max_tokens


def _template_tokens(config: Config, settings: ModelConfig, name: str) -> int:
    template = load_templates(config.run.templates)[name]
    empty = template.fill(**dict.fromkeys(template.variables, ""))
    return len(load_tokenizer(settings.model).encode_chat(empty, think=False)) + MARGIN_TOKENS

"""Projecting a run's hours, disk and tokens from its models' shapes and stated rates."""

import json
import math
from dataclasses import dataclass

import msgspec

from streamrl.config import Config
from streamrl.errors import FatalError
from streamrl.hub import model_folder
from streamrl.messages import Route
from streamrl.run_folder import kept_versions
from streamrl.tutoring.triggers import examination_route

# One H100 SXM, and the shares of its peak that the default rates assume.
PEAK_FLOPS, PEAK_BYTES_A_SECOND = 989e12, 3.35e12
COMPUTE_SHARE, BANDWIDTH_SHARE = 0.4, 0.6
DECODE_BATCH = 128
# Forward passes a trained token costs: the reference, the start of the step, and three for the update.
LEARNER_PASSES = 4.75
TEMPLATE_TOKENS, CRITERION_TOKENS = 250, 30


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    response_tokens: int
    answer_tokens: int
    criteria: int
    reply_tokens: int


@dataclass(frozen=True)
class Shape:
    parameters: int
    cache_bytes: int
    """For each token of context, in bf16."""

    @classmethod
    def of(cls, model: str) -> "Shape":
        config = json.loads((model_folder(model, weights=False) / "config.json").read_bytes())
        try:
            width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
            head, key_heads = config.get("head_dim") or width // heads, config.get("num_key_value_heads", heads)
            layer = width * (2 * head * (heads + key_heads) + 3 * config["intermediate_size"])
        except KeyError as missing:
            raise FatalError(f"cannot tell the size of {model}: its config.json has no {missing}") from None
        embeddings = config["vocab_size"] * width * (1 if config.get("tie_word_embeddings") else 2)
        return cls(layers * layer + embeddings, layers * key_heads * head * 4)

    def prefill_rate(self) -> float:
        return COMPUTE_SHARE * PEAK_FLOPS / (2 * self.parameters)

    def decode_rate(self, context: float) -> float:
        return BANDWIDTH_SHARE * PEAK_BYTES_A_SECOND / (2 * self.parameters / DECODE_BATCH + self.cache_bytes * context)


class Projection(msgspec.Struct):
    gpus: dict[str, int]
    gpu_hours: dict[str, float]
    hours: float
    disk_gb: float
    judge_tokens: dict[str, int]
    rates: dict[str, float]
    """Tokens a second on one GPU."""


def disk_bytes(config: Config, parameters: int) -> int:
    """One more checkpoint and version exist while they are written. 4 bytes cover fp32, or bf16 with an untied head."""
    checkpoints = 0 if config.train.lora_rank else 12 * (config.train.keep_checkpoints + 1)
    train = config.train
    snapshots = min(train.epochs or math.inf, train.keep_snapshots) + (
        train.keep_snapshots if train.snapshot_every else 0
    )
    return int(parameters * (checkpoints + 4 * (kept_versions(train.max_lag) + 2 + snapshots)))


def project(config: Config, work: Workload, gpus: int, stated_rates: dict[str, float]) -> Projection:
    policy = Shape.of(config.policy.model)
    judge, tutor = (None if each.engine == "openai" else Shape.of(each.model) for each in (config.judge, config.tutor))
    shown = TEMPLATE_TOKENS + work.prompt_tokens + work.answer_tokens
    rates = {
        "rollout": policy.decode_rate(work.prompt_tokens + work.response_tokens / 2),
        "learner": policy.prefill_rate() / LEARNER_PASSES,
    }
    for name, shape in (("judge", judge), ("tutor", tutor)):
        if shape:
            rates |= {
                f"{name}_prefill": shape.prefill_rate(),
                f"{name}_decode": shape.decode_rate(shown + work.reply_tokens / 2),
            }
    if unknown := stated_rates.keys() - rates.keys():
        raise FatalError(f"unknown rate {min(unknown)}; choose from {', '.join(rates)}")
    rates |= stated_rates

    train, size = config.train, config.sampling.group_size
    if not (train.epochs or train.max_steps):
        raise FatalError("a run without an end has no projection; set train.epochs or train.max_steps")
    groups = min(work.prompts * (train.epochs or 10**9), (train.max_steps or 10**9) * train.batch_prompts)
    epoch_steps = math.ceil(work.prompts / train.batch_prompts)
    examined = groups * min(1, epoch_steps / (config.tutor.every or epoch_steps)) * (config.tutor.trigger != "none")
    route = examination_route(config.tutor)
    sampled = {Route.DIRECT: 0, Route.SAMPLED: 2, Route.JUDGED: config.tutor.rollouts or size}[route]
    judged_groups = groups + examined * (route is Route.JUDGED)
    answers = groups * size + examined * sampled * (route is Route.JUDGED)
    verdicts = answers * (work.criteria + 2 * config.judge.guards)
    replies = {"reasoning": verdicts, "verifier": answers, "logit": 0}[config.judge.kind]
    tokens = {
        "rollout": (groups * size + examined * sampled) * work.response_tokens,
        "learner": groups * (work.prompt_tokens + size * work.response_tokens),
        "judge_prefill": judged_groups * (TEMPLATE_TOKENS + work.prompt_tokens)
        + answers * work.answer_tokens
        + verdicts * CRITERION_TOKENS,
        "judge_decode": replies * work.reply_tokens,
        "tutor_prefill": examined * (shown + work.answer_tokens),
        "tutor_decode": examined * 2 * work.reply_tokens,
    }
    hours = {name: count / rates[name] / 3600 for name, count in tokens.items() if name in rates}
    gpu_hours = {"learner": hours.pop("learner"), "policy": hours.pop("rollout")}
    gpu_hours |= {"judge and tutor": sum(hours.values())} if hours else {}
    split = _split(gpu_hours, gpus)
    return Projection(
        gpus=split,
        gpu_hours=gpu_hours,
        hours=max(gpu_hours[stage] / split[stage] for stage in split),
        disk_gb=disk_bytes(config, policy.parameters) / 1e9,
        judge_tokens={kind: round(tokens[f"judge_{kind}"]) for kind in ("prefill", "decode")},
        rates=rates,
    )


def _split(gpu_hours: dict[str, float], gpus: int) -> dict[str, int]:
    """The stages overlap, so the slowest sets the pace, and each further GPU goes to it."""
    split = dict.fromkeys(gpu_hours, 1)
    if gpus < len(split):
        raise FatalError(f"a projection needs --gpus {len(split)} or more, one for each of: {', '.join(split)}")
    for _ in range(gpus - len(split)):
        split[max(split, key=lambda stage: gpu_hours[stage] / split[stage])] += 1
    return split

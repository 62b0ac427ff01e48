"""`streamrl plan`."""

from collections.abc import Sequence

from streamrl.cli.terminal import print_json, say
from streamrl.config import Config
from streamrl.data.selection import Rules, import_prompts
from streamrl.errors import FatalError
from streamrl.projection import Workload, project

DEVICE_KEYS = {"learner": "train.device", "policy": "policy.device", "judge and tutor": "judge.device"}


def count_prompts(config: Config) -> int:
    """Loads no tokenizer, so prompts over the token limit count too."""
    rules = Rules(limit=config.data.limit, skip_bad_rows=config.data.skip_bad_rows)
    return sum(1 for _ in import_prompts(config.data.path, rules))


def plan(config: Config, work: Workload, gpus: int, rates: Sequence[str], as_json: bool) -> None:
    projection = project(config, work, gpus, dict(map(_rate, rates)))
    if as_json:
        print_json(projection)
        return
    say(f"A projection, not a measurement: {projection.hours:.1f} hours on {gpus} H100s", "bold")
    first = 0
    for stage, count in projection.gpus.items():
        devices = ",".join(f"cuda:{index}" for index in range(first, first + count))
        say(f"  {stage:<16}{projection.gpu_hours[stage]:7.1f} GPU-hours   --set {DEVICE_KEYS[stage]}={devices}")
        first += count
    prefill, decode = (projection.judge_tokens[kind] / 1e6 for kind in ("prefill", "decode"))
    say(f"Judge tokens: {prefill:,.1f} million read, with prefixes shared, and {decode:,.1f} million written")
    say(f"Disk: {projection.disk_gb:.0f} GB for weights and checkpoints")
    say("Rates, in tokens a second on one GPU; replace one with --rate NAME=VALUE:")
    say("  " + ", ".join(f"{name} {rate:,.0f}" for name, rate in projection.rates.items()))


def _rate(option: str) -> tuple[str, float]:
    name, _, value = option.partition("=")
    try:
        if float(value) > 0:
            return name, float(value)
    except ValueError:
        pass
    raise FatalError(f"--rate takes NAME=VALUE with a value above 0, not {option!r}")

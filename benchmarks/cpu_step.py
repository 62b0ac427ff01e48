"""One whole step of `streamrl train` against one of TRL's GRPOTrainer: seconds and peak memory, loading left out."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import workload
from tests.commands import arguments, ask_sqlite
from tests.conftest import write_rows
from tests.servers import wait_until

ENVIRONMENT = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}


def start(command, folder):
    with (folder / "output").open("w") as output:
        return subprocess.Popen(command, stdout=output, stderr=output, env=ENVIRONMENT)


def peak_gigabytes(process, folder):
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError((folder / "output").read_text()[-2000:])
    return usage.ru_maxrss * 1024 / 1e9


def ours(prompts, max_tokens, judged, folder):
    checks = [{"check": {"id": "keywords:existence", "args": {"keywords": [word]}}} for word in workload.KEYWORDS]
    rubric = [
        {"criterion": text, "weight": 1} | ({} if judged else check)
        for text, check in zip(workload.CRITERIA, checks, strict=True)
    ]
    data = write_rows(folder / "prompts.jsonl", [{"prompt": prompt, "rubric": rubric} for prompt in prompts])
    settings = {f"sampling__{name}": value for name, value in workload.SAMPLING.items()}
    settings |= {"sampling__group_size": workload.GROUP_SIZE, "sampling__max_tokens": max_tokens}
    settings |= {"train__learning_rate": workload.LEARNING_RATE, "train__kl": workload.KL, "train__epochs": 1}
    run = folder / "run"
    settings |= {"run__dir": run, "data__path": data, "data__heldout": "", "tutor__trigger": "none"}
    settings["judge__guards"] = False  # Both sides score the same five criteria.
    process = start(arguments(["train", "smoke"], settings), folder)
    wait_until(lambda: ask_sqlite(run, "SELECT 1 FROM jobs"), 600)
    started = time.perf_counter()
    # A step ends when its weights are published.
    wait_until(lambda: ask_sqlite(run, "SELECT 1 FROM steps"), 3600, every=0.2)
    seconds = time.perf_counter() - started
    [(learning, tokens, flat)] = ask_sqlite(run, "SELECT seconds - idle_seconds, tokens, flat_fraction FROM steps")
    return {
        "seconds": seconds,
        "learner_seconds": learning,
        "tokens": tokens,
        "flat": flat,
        "gb": peak_gigabytes(process, folder),
    }


def trl(prompts, max_tokens, judged, folder, continuous=False, pure=False):
    work = json.dumps(
        {"prompts": prompts, "max_tokens": max_tokens, "judged": judged, "continuous": continuous, "pure": pure}
    )
    process = start([sys.executable, "-m", "benchmarks.trl_peer", work, folder / "result"], folder)
    return {"gb": peak_gigabytes(process, folder)} | json.loads((folder / "result").read_text())


SIDES = {
    "ours": ours,
    "trl": trl,
    "trl-pure-bf16": partial(trl, pure=True),
    "trl-continuous": partial(trl, continuous=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a JSONL file of real prompts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rewards", nargs="+", choices=["judged", "checked"], default=["judged", "checked"])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["ours", "trl", "trl-pure-bf16"])
    options = parser.parse_args()
    prompts = workload.real_prompts(options.prompts, options.seed)
    for rewards in options.rewards:
        for side in options.sides:
            with tempfile.TemporaryDirectory() as folder:
                result = SIDES[side](prompts, options.max_tokens, rewards == "judged", Path(folder))
            print(rewards, side, {name: round(value, 2) for name, value in result.items()}, flush=True)


if __name__ == "__main__":
    main()

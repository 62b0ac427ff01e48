"""Prints a line of JSON for each section. `--tiny` runs the same code on a CPU."""

import argparse
import json
import traceback

import torch
import transformers

from benchmarks.gpu import engine, learner, peer
from benchmarks.gpu.bench import Bench, free_memory

SECTIONS = {
    "parity": learner.parity,
    "parity_when_recomputing": learner.parity_when_recomputing,
    "learner": learner.step,
    "lora": learner.lora_step,
    "saving": learner.saving,
    "judge": engine.judge,
    "decoder": engine.decoder,
    "trl": peer.fastest_step,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    card = "cpu" if options.tiny else torch.cuda.get_device_name()
    print(json.dumps({"on": {"device": card, "torch": torch.__version__, "transformers": transformers.__version__}}))
    failed = False
    for name in options.sections:
        try:
            result = SECTIONS[name](Bench(options.tiny))
        except Exception:
            traceback.print_exc()
            result = {"ok": False}
        failed |= result.get("ok") is False
        print(json.dumps({name: result}), flush=True)
        free_memory()
    return failed


if __name__ == "__main__":
    raise SystemExit(main())

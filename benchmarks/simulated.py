"""Stand-ins for the learner's model work, so that a benchmark can time everything around it."""

import json
import shutil
import time
from types import SimpleNamespace

from benchmarks.workload import MODEL
from streamrl.hub import model_folder
from streamrl.messages import UpdateStats


def long_context_tokenizer(folder):
    """A real tokenizer, with Qwen3's context."""
    shutil.copytree(model_folder(MODEL, weights=False), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 40960}))
    return folder


def replace_the_trainer(seconds_for):
    """The learner's loop, batch log and commits stay real."""
    from streamrl.workers import learner

    def step(_, groups):
        time.sleep(seconds_for(groups))
        return UpdateStats(0.0, 1, 4, 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)

    def nothing(*_):
        return None

    learner.LeadTrainer = lambda _, ranks: SimpleNamespace(
        device=ranks.device, start_digest="", step=step, save=nothing
    )
    learner.Publisher = lambda *_: SimpleNamespace(snapshot=nothing, write=nothing)

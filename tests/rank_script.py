"""Run under torchrun by test_ranks.py: one mini-batch's gradients, then a step and a checkpoint."""

import sys
from pathlib import Path

from safetensors.torch import save_file

from streamrl.config_files import load_config
from streamrl.learning.ranks import join_ranks, whole
from streamrl.learning.trainer import Trainer
from tests import tiny
from tests.groups import make_groups


def exercise(config, ranks, folder):
    groups = make_groups(tiny.stock_model(config.policy.model), 7)
    # A last mini-batch of one response leaves one of two ranks with no tokens.
    groups[-1].rewards[1:] = [None] * 3
    trainer = Trainer(config, ranks)
    if any(folder.glob("rank*")):
        trainer.load(folder)
    results = {}
    for number, minibatch in enumerate(trainer.minibatches(groups)):
        trainer.accumulate_gradients(minibatch, {})
        named = trainer.model.named_parameters()
        results |= {f"gradient/{number}/{name}": whole(each.grad).clone() for name, each in named if each.requires_grad}
        trainer.optimizer.zero_grad()
    trainer.step(2, groups)
    (folder / "after").mkdir(exist_ok=True)
    trainer.save(folder / "after")
    return results | trainer.serving_weights()


if __name__ == "__main__":
    ranks = join_ranks("cpu", load_config(sys.argv[1]).policy.model)
    for case in map(Path, sys.argv[2:]):
        results = exercise(load_config(sys.argv[1], (case / "overrides").read_text().split()), ranks, case)
        if ranks.rank == 0:
            save_file(results, case / "results")

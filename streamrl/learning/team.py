"""Rank 0 alone uses the bus and the store. It tells the other ranks which of the trainer's methods to run with it."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from streamrl.config import Config
from streamrl.learning.ranks import Ranks
from streamrl.learning.trainer import Trainer
from streamrl.messages import ScoredGroup, UpdateStats
from streamrl.modeling.weights import NamedWeights


class _Order(msgspec.Struct):
    method: str
    step: int = 0
    groups: list[ScoredGroup] = []
    folder: str = ""
    """Relative to the run's folder, which machines may mount anywhere."""


class LeadTrainer(Trainer):
    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._run_folder = Path(config.run.dir)
        _tell(ranks, _Order("start"))
        super().__init__(config, ranks)

    def step(self, number: int, groups: Sequence[ScoredGroup]) -> UpdateStats:
        _tell(self._ranks, _Order("step", number, list(groups)))
        return super().step(number, groups)

    def serving_weights(self) -> NamedWeights:
        _tell(self._ranks, _Order("serving_weights"))
        return super().serving_weights()

    def save(self, folder: Path) -> None:
        _tell(self._ranks, _Order("save", folder=str(folder.relative_to(self._run_folder))))
        super().save(folder)

    def load(self, folder: Path) -> None:
        _tell(self._ranks, _Order("load", folder=str(folder.relative_to(self._run_folder))))
        super().load(folder)


def dismiss(ranks: Ranks) -> None:
    _tell(ranks, _Order("stop"))


def follow(config: Config, ranks: Ranks) -> None:
    """The whole life of any other rank."""
    if _hear(ranks).method == "stop":
        return
    trainer = Trainer(config, ranks)
    while (order := _hear(ranks)).method != "stop":
        match order.method:
            case "step":
                trainer.step(order.step, order.groups)
            case "serving_weights":
                trainer.serving_weights()
            case "save":
                trainer.save(Path(config.run.dir, order.folder))
            case "load":
                trainer.load(Path(config.run.dir, order.folder))


def _tell(ranks: Ranks, order: _Order) -> None:
    if ranks.count > 1:
        ranks.broadcast(msgspec.msgpack.encode(order))


def _hear(ranks: Ranks) -> _Order:
    return msgspec.msgpack.decode(ranks.broadcast(), type=_Order)

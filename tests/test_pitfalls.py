"""Faults that other trainers have had, and that no other test here would notice."""

import pytest
import torch

from streamrl.errors import FatalError
from streamrl.learning.trainer import Trainer
from streamrl.modeling.weights import read_weights
from streamrl.prompts import Revision, Turn
from streamrl.rewards.rubrics import Criterion
from streamrl.run_folder import kept_versions
from streamrl.templating import load_templates
from streamrl.tutoring import Case
from streamrl.tutoring.tutor import Tutor
from tests import tiny
from tests.fakes import NO, ScriptedAdvisor, ScriptedEngines
from tests.groups import ALONE, make_groups
from tests.pipeline import run_to_end


def test_weights_with_a_missing_or_unknown_tensor_are_refused(tmp_path):
    for tied in (True, False):
        tiny.save_model(tmp_path / str(tied), tie_word_embeddings=tied)
    for tied in (True, False):
        with pytest.raises(FatalError, match="lm_head"):
            read_weights(tiny.stock_model(tmp_path / str(tied)), tmp_path / str(not tied))


def test_a_tied_head_is_still_tied_after_a_resume(configure, model, tmp_path):
    groups, first, second = make_groups(tiny.stock_model(model), 2), *(Trainer(configure(), ALONE) for _ in range(2))
    first.step(1, groups)
    first.save(tmp_path)
    second.load(tmp_path)
    second.step(2, groups)
    assert torch.equal(second.model.lm_head.weight, second.model.model.embed_tokens.weight)
    assert not torch.equal(second.model.lm_head.weight, first.model.lm_head.weight)


async def test_pruning_remembers_what_was_written_before_a_restart(configure):
    settings = {"train__checkpoint_every": 1, "train__keep_snapshots": 0, "train__max_lag": 0, "tutor__trigger": "none"}
    for epochs in (1, 2, 3):
        folder = (await run_to_end(configure(train__epochs=epochs, **settings))).folder
    assert sorted(each.name[:10] for each in folder.checkpoints.path.iterdir()) == ["step000005", "step000006"]
    assert len([*folder.weights.path.glob("step*")]) <= kept_versions(0) + 1


async def test_the_pair_is_drawn_in_either_order_and_kept_as_shown(configure):
    advisor, answers = ScriptedAdvisor(lambda _: NO), ["Alpha!", "Beta!", "Gamma!"]
    tutor, pairs = Tutor(configure(), load_templates(), ScriptedEngines(advisor=advisor)), set()
    revision = Revision("p", 0, (Turn("user", "Greet me."),), (Criterion("Is it kind?", 1),))
    for seed in range(40):
        first, second = (await tutor.examine(Case(revision, answers, seed=seed))).pair
        shown = advisor.questions[-1].messages[0].content
        assert shown.index(first) < shown.index(second)
        pairs.add((first, second))
    assert len(pairs) == 6

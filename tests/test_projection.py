import json

import pytest

from streamrl.config_files import load_config
from streamrl.errors import FatalError
from streamrl.projection import Shape, Workload, project
from tests import tiny
from tests.commands import streamrl

WORK = Workload(prompts=4000, prompt_tokens=400, response_tokens=1500, answer_tokens=700, criteria=7, reply_tokens=600)


def preset(name, model, *overrides):
    return load_config(name, ["data.path=x", f"policy.model={model}", f"judge.model={model}", *overrides])


def test_a_shape_counts_the_models_matrices(model):
    assert Shape.of(model).parameters == sum(p.numel() for p in tiny.stock_model(model).parameters() if p.dim() == 2)


def test_spare_gpus_go_to_the_slowest_stage(model):
    rates = dict.fromkeys(["rollout", "learner", "judge_prefill", "tutor_prefill", "tutor_decode"], 1e9)
    projection = project(preset("paper", model), WORK, 8, rates | {"judge_decode": 1000})
    assert projection.judge_tokens["decode"] == 12_000 * 8 * 7 * 600
    assert projection.gpus == {"learner": 1, "policy": 1, "judge and tutor": 6}
    assert projection.hours == pytest.approx(12_000 * 8 * 7 * 600 / 1000 / 3600 / 6, rel=1e-3)
    assert project(preset("fast", model), WORK, 4, {}).judge_tokens["decode"] == 0
    with pytest.raises(FatalError, match="--gpus 3 or more"):
        project(preset("paper", model), WORK, 2, {})


@pytest.mark.parametrize(
    ("overrides", "rollouts", "replies"),
    [
        (["judge.guards=true"], 8 + 2, 8 * 9),
        (["judge.kind=verifier"], 8 + 2, 8),
        (["tutor.trigger=always"], 8, 8 * 7),
        (["tutor.trigger=variance", "tutor.rollouts=6"], 8 + 6, (8 + 6) * 7),
    ],
)
def test_what_a_prompts_turn_costs(model, overrides, rollouts, replies):
    projection = project(preset("paper", model, *overrides), WORK, 4, {"rollout": 1500})
    assert projection.gpu_hours["policy"] == pytest.approx(12_000 * rollouts / 3600)
    assert projection.judge_tokens["decode"] == 12_000 * replies * 600


def test_the_command(config_file):
    assert "A projection" in streamrl("plan", config_file, "--gpus", 4).stdout
    stated = streamrl("plan", config_file, "--gpus", 3, "--prompts", 10, "--rate", "learner=1", "--json").stdout
    assert json.loads(stated)["gpu_hours"]["learner"] == pytest.approx(20 * (400 + 4 * 1500) / 3600)

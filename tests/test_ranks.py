import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from streamrl.config_files import load_config
from streamrl.learning.batches import Branch, balance
from streamrl.learning.trainer import Trainer
from streamrl.messages import Rollout
from tests import tiny
from tests.commands import ask_sqlite, report, started, streamrl
from tests.groups import ALONE, make_groups
from tests.rank_script import exercise
from tests.servers import free_port, wait_until

COMMON = ["train.minibatch_prompts=3", "train.microbatch_tokens=14", "train.kl=0.1"]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 8))
def test_ranks_get_equal_tokens_to_within_one_response(lengths, ranks):
    branches = [Branch([1], Rollout([1] * n, [0.0] * n, 0, False), 1.0) for n in lengths]
    shares = balance(branches, ranks)
    assert [each for share in shares for each in share] == branches
    for share in shares:
        assert sum(len(each.inputs) + 1 for each in share) <= (sum(lengths) + len(lengths)) / ranks + max(lengths) + 1


@pytest.mark.slow
def test_two_ranks_match_one_and_checkpoints_pass_between_them(config_file, model, tmp_path):
    cases = {tmp_path / "full": COMMON, tmp_path / "lora": [*COMMON, "train.lora_rank=3"]}
    for folder, overrides in cases.items():
        folder.mkdir()
        (folder / "overrides").write_text(" ".join(overrides))
        earlier = Trainer(load_config(str(config_file), overrides), ALONE)
        earlier.step(1, make_groups(tiny.stock_model(model), 4, seed=1))
        earlier.save(folder)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", "-m", "tests.rank_script", config_file, *cases]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    for folder, overrides in cases.items():
        config, by_two = load_config(str(config_file), overrides), load_file(folder / "results")
        from_two = Trainer(config, ALONE)
        from_two.load(folder / "after")
        assert all(torch.equal(by_two[name], tensor) for name, tensor in from_two.serving_weights().items())
        by_one = exercise(config, ALONE, folder)
        assert by_one.keys() == by_two.keys()
        assert all((by_two[name] - each).norm() <= 1e-4 * each.norm() for name, each in by_one.items())
        names = [name for name in by_one if name.startswith("gradient")]
        actual, expected = (torch.cat([each[name].flatten() for name in names]) for each in (by_two, by_one))
        assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.slow
def test_up_restarts_the_ranks_together_and_one_rank_continues_their_run(config_file, tmp_path):
    run, settings = tmp_path / "run", {"tutor__trigger": "none", "train__checkpoint_every": 3}
    with started("up", config_file, train__device="cpu,cpu", train__epochs=6, **settings) as process:
        wait_until(lambda: ask_sqlite(run, "SELECT 1 FROM checkpoints"), 120)
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [held for each in family for held in each.net_connections() if held.status == "LISTEN"]
        assert {held.laddr.ip for held in sockets} == {"127.0.0.1"}
        next(each for each in family if each.environ().get("RANK") == "1").kill()
        output = process.communicate(timeout=120)[0]
    assert (process.returncode, "learner-1" in output) == (0, True), output
    streamrl("train", config_file, train__epochs=7, **settings)
    ledger = report("status", run)["ledger"]
    assert (ledger["trained"], ledger["balanced"]) == (56, True)

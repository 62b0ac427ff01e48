import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from streamrl.errors import FatalError
from streamrl.modeling.attention import tree_states
from streamrl.modeling.loading import load_model
from streamrl.modeling.tree import build_tree, split_by_budget
from tests import tiny

CPU = torch.device("cpu")
sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8)


@given(sequences)
def test_each_distinct_prefix_is_packed_once(given_sequences):
    tree = build_tree(given_sequences)
    assert len(tree.tokens) == len({tuple(each[: n + 1]) for each in given_sequences for n in range(len(each))})
    for sequence, path in zip(given_sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))


@given(sequences, st.integers(1, 30))
def test_splitting_keeps_every_sequence_and_the_budget(given_sequences, budget):
    parts = [given_sequences[part] for part in split_by_budget(given_sequences, budget)]
    assert [each for part in parts for each in part] == given_sequences
    assert all(len(part) == 1 or len(build_tree(part).tokens) <= budget for part in parts)


@pytest.fixture(scope="module", params=["qwen3", "llama"])
def packed_and_stock(request, tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), request.param)
    return load_model(folder, CPU, torch.float32), tiny.stock_model(folder)


@given(sequences)
@torch.no_grad()
def test_packed_logprobs_match_unpacked_ones(packed_and_stock, given_sequences):
    packed, stock = packed_and_stock
    tree = build_tree(given_sequences)
    actual = packed.lm_head(tree_states(packed, tree, np.concatenate(tree.paths))).log_softmax(-1)
    expected = torch.cat([stock(torch.tensor([each])).logits[0] for each in given_sequences]).log_softmax(-1)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings"), [("mistral", {"sliding_window": 64}), ("granite", {"logits_scaling": 8})]
)
def test_a_model_that_packing_would_change_is_refused(tmp_path, kind, settings):
    with pytest.raises(FatalError, match="not supported"):
        load_model(tiny.save_model(tmp_path, kind, **settings), CPU, torch.float32)

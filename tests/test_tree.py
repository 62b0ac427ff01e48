import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from streamrl.modeling import attention
from streamrl.modeling.devices import Device
from streamrl.modeling.forward import is_packed, tree_states
from streamrl.modeling.fusing import fuse_layers
from streamrl.modeling.loading import load_model
from streamrl.modeling.tree import build_tree, split_by_budget
from tests import tiny

CPU = Device(torch.device("cpu"), torch.float32)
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
    assert is_packed(packed)
    tree = build_tree(given_sequences)
    actual = packed.lm_head(tree_states(packed, tree, np.concatenate(tree.paths))).log_softmax(-1)
    expected = torch.cat([stock(torch.tensor([each])).logits[0] for each in given_sequences]).log_softmax(-1)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def flash_semantics(query, key, value, query_ends, key_ends, max_q, max_k, scale, window_size, enable_gqa=True):
    """What the GPU kernel computes: each sequence apart, with its causal mask aligned to the last key."""
    assert (window_size, query_ends.dtype, key_ends.dtype) == ((-1, 0), torch.int32, torch.int32)
    assert (max_q, max_k) == (query_ends.diff().max(), key_ends.diff().max())
    outputs = []
    for q, k, v in zip(
        query.split(query_ends.diff().tolist()), *(x.split(key_ends.diff().tolist()) for x in (key, value)), strict=True
    ):
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads_first = (each.transpose(0, 1) for each in (q, k, v))
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
        )
    return torch.cat(outputs, dim=1).transpose(0, 1)


@given(sequences)
def test_the_gpus_single_call_is_laid_out_like_the_segments(given_sequences):
    tree = build_tree(given_sequences)
    layout = attention.TreeLayout(tree, CPU.torch)
    tensors = [torch.randn(1, heads, len(tree.tokens), 8) for heads in (4, 2, 2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "varlen_attn", flash_semantics)
        torch.testing.assert_close(layout.in_one_call(*tensors, 0.3), layout.attend(0, *tensors, 0.3))


@pytest.mark.slow
def test_fused_layers_give_the_same_and_compile_for_no_new_length(model):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    plain, fused = (load_model(model, CPU, torch.float32) for _ in range(2))
    fuse_layers(fused, backend)
    counts = []
    for length in (5, 9, 23, 50, 111):
        tree = build_tree([list(range(length)), [0, 1, 7]])
        torch.testing.assert_close(tree_states(fused, tree, tree.paths[0]), tree_states(plain, tree, tree.paths[0]))
        counts.append(len(graphs))
    # Two graphs before attention and two after it serve every layer, and one is the last norm's.
    assert counts == [5] * 5

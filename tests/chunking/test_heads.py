"""Every head through the real stages and partitioner, in chunks of 7 rows or fewer."""

import pytest
import torch

import fxgraft
from cases import more_heads
from cases.loss_heads import HEADS, TRAPS, run
from fxgraft.testing import Host, plugin
from support.losses import DIM, OPTIONS, ROWS, VOCAB, assert_matches_eager, assert_same, strategies

ALL = HEADS | TRAPS | more_heads.HEADS
RECOMPUTED = {
    *("dpo", "fp16_autocast", "orpo_on_halves", "load_balancing", "two_losses", "per_row_output"),
    *(name for name in TRAPS if name.startswith("grad_")),
}
DYNAMIC = [
    *("plain_ce", "shifted_logits", "dpo", "bce_with_logits", "time_major_shifted", "codebooks"),
    *("arange_indexing_3d", "orpo_on_halves", "temperature_for_each_sequence", "flattened_mse"),
]
QUICK = {*HEADS, *TRAPS, "weights_first"}
CHUNKED = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.thorough)
    for name in ALL
    if name != "gather_across_rows"
]


def watching_for_logits(found):
    """A plugin that lists the logits-sized tensors that the graph still computes."""

    def watch(gm, ctx):
        for node in gm.graph.nodes:
            value = node.meta.get("val")
            is_made_here = node.op == "call_function" and not getattr(node.target, "is_view", False)
            is_tensor = isinstance(value, torch.Tensor)
            if is_made_here and is_tensor and value.numel() >= ROWS * VOCAB // 2:
                found.append(node.name)

    return plugin("watch", fxgraft.Pass("watch", watch, "joint", after=["chunking"]))


@pytest.mark.parametrize("name", CHUNKED)
def test_a_head_is_chunked_and_matches_eager(name):
    module, inputs = ALL[name](ROWS, DIM, VOCAB)
    large = []
    compiled = Host(options=OPTIONS | {"plugins": [watching_for_logits(large)]}).compile(module)
    with fxgraft.record() as report:
        assert_matches_eager(name, module, inputs, compiled)
    assert set(strategies(report)) == {"recompute" if name in RECOMPUTED else "deferred scale"}
    assert not any("not chunked" in remark.message for remark in report.remarks)
    returns_logits = "logits_returned" in name or name in ("shifted_and_returned", "hf_llama")
    assert len(large) == returns_logits


@pytest.mark.parametrize("name", ["shifted_and_returned", "jensen_shannon_shifted", "z_loss"])
def test_recompute_on_request_matches_eager(name):
    module, inputs = ALL[name](ROWS, DIM, VOCAB)
    with fxgraft.record() as report:
        compiled = Host(options=OPTIONS | {"chunking.strategy": "recompute"}).compile(module)
        assert_matches_eager(name, module, inputs, compiled)
    assert strategies(report) == ["recompute"]


@pytest.mark.parametrize("name", DYNAMIC)
def test_one_dynamic_graph_serves_every_row_count(name):
    module, _ = ALL[name](ROWS - 4, DIM, VOCAB)
    compiled = Host(options=OPTIONS).compile(module, dynamic=True)
    with fxgraft.record() as report:
        for rows in (ROWS - 4, 20, 116):
            assert_matches_eager(name, module, ALL[name](rows, DIM, VOCAB)[1], compiled)
    assert len(strategies(report)) == 1


@pytest.mark.parametrize("name", ["plain_ce", "shifted_and_returned", "dpo", "top_k_metrics"])
def test_evaluation_under_no_grad_is_chunked(name):
    module, inputs = ALL[name](ROWS, DIM, VOCAB)
    with torch.no_grad(), fxgraft.record() as report:
        assert_same(Host(options=OPTIONS).compile(module)(*inputs), module(*inputs))
    assert strategies(report) == ["single pass"]


@pytest.mark.parametrize("rows_in_a_chunk", [1, 2, 9, 258])
def test_259_rows_with_class_weights_in_chunks_of_any_size(rows_in_a_chunk):
    module, inputs = HEADS["class_weights"](259, DIM, VOCAB)
    inputs[1][:40] = -100
    options = OPTIONS | {"chunking.chunk_bytes": rows_in_a_chunk * VOCAB * 4}
    with fxgraft.record() as report:
        assert_matches_eager("fp32", module, inputs, Host(options=options).compile(module))
    assert report.remarks[0].data["chunk_rows"] == rows_in_a_chunk


def test_a_side_term_gets_the_upstream_gradient():
    module, inputs = HEADS["aux_loss_input"](ROWS, DIM, VOCAB)
    _, gradients = run(module, inputs, Host(options=OPTIONS).compile(module), upstream=0.25)
    assert gradients["input2"].item() == 0.25

"""Memory, order, editing and the codec."""

import graphlib
import json

import pytest
import torch

from fxgraft import graph
from support.graphs import trace

aten = torch.ops.aten


def test_a_buffer_lives_from_its_first_use_to_its_last_and_an_input_from_the_start():
    a, b, given = graph.Allocation(1), graph.Allocation(10), graph.Allocation(100, is_input=True)
    assert graph.live_bytes([[a], [], [a, b, given], [b], []]) == [101, 101, 111, 10, 0]


def test_the_peak_leaves_out_what_fusion_never_stores():
    x = torch.ones(32, 32)
    gm = trace(lambda x: (x @ x).sin().t().cos().sum(), x)
    assert graph.peak_bytes(gm.graph) == x.nbytes + 4
    assert graph.peak_bytes(gm.graph, fusion=False) == 2 * x.nbytes


def test_a_stable_order_moves_only_what_must_wait():
    assert graph.stable_order("abcd", lambda item: {"a": "cz"}.get(item, "")) == list("bcad")
    with pytest.raises(graphlib.CycleError):
        graph.stable_order("ab", {"a": "b", "b": "a"}.get)


def test_an_edit_may_use_a_later_node_but_not_reorder_draws():
    def fn(x):
        return torch.rand_like(x.sin()), torch.rand_like(x), x.cos()

    gm = trace(fn, torch.ones(2))
    x, sine, first, second, cosine, _ = gm.graph.nodes
    sine.args = (cosine,)
    graph.restore_order(gm.graph)
    assert list(gm.graph.nodes)[:-1] == [x, cosine, sine, first, second]
    sine.args = (second,)
    with pytest.raises(graph.BadGraph, match="reorder random ops"):
        graph.restore_order(gm.graph)


def test_the_editor_takes_symbolic_sizes_and_adds_no_guard():
    gm = trace(lambda x: x.sin(), torch.ones(6, 4), mode="symbolic")
    x, sine, output = gm.graph.nodes
    rows, columns = graph.shape(x)
    editor, guards = graph.Editor(gm.graph), list(rows.node.shape_env.guards)
    with editor.before(output, like=sine):
        output.args = (editor.reshape(editor.cast(sine, torch.float64), [rows * columns]),)
    gm.recompile()
    torch.testing.assert_close(gm(y := torch.rand(3, 5)), y.sin().double().flatten())
    assert rows.node.shape_env.guards == guards


def test_the_codec_keeps_every_kind_of_argument():
    call = [aten.to.dtype, aten.add, (1, 2.5, None, "a"), {"dtype": torch.int8, 3: float("-inf")}]
    call += [slice(1, None), 1j, torch.device("cpu"), torch.channels_last, b"own"]
    text = json.dumps(graph.encode(call, lambda item: {"bytes": item.decode()}), allow_nan=False)
    assert graph.decode(json.loads(text), {"bytes": str.encode}) == call
    with pytest.raises(TypeError, match="bytes has no JSON form"):
        graph.encode(call)

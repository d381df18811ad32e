"""Which nodes make a region, and what a region costs."""

import operator
import sys

import pytest
import torch

from cases.slow_link import gathered
from fxgraft.regions import traffic
from fxgraft.testing import Host, check_regions
from support.graphs import trace
from support.overlap import detect, ops_of

aten = torch.ops.aten


def found(fn, *inputs, **kwargs):
    return [ops_of(region.nodes) for region in detect(trace(fn, *inputs, **kwargs))]


def test_a_run_splits_into_its_connected_parts_in_graph_order():
    def fn(x, y):
        a, b = x.sin(), y.exp()
        return b.log(), a.cos(), x.tanh()

    assert found(fn, torch.ones(4), torch.ones(4)) == [["sin", "cos"], ["exp", "log"]]


@pytest.mark.parametrize(
    "breaker",
    [
        lambda y: y @ y,
        lambda y: torch.conv1d(y[None], y[..., None]),
        lambda y: torch.cat([y] * 9),
        lambda y: torch.histc(y),
        lambda y: torch.ops.prims.fft_r2c(y, dim=[0], onesided=True),
        lambda y: torch._int_mm(y.to(torch.int8), y.to(torch.int8)),
        gathered,
    ],
    ids=["mm", "conv", "wide cat", "fallback", "no lowering", "int mm", "collective"],
)
def test_nothing_crosses_a_node_that_is_not_fusible(breaker):
    def fn(x, y):
        a = x.sin().cos()
        other = breaker(y)
        return a.exp().log(), other

    assert found(fn, torch.ones(4), torch.ones(32, 32)) == [["sin", "cos"], ["exp", "log"]]


def test_a_narrow_cat_fuses():
    assert found(lambda x: torch.cat([x.sin()] * 8).cos(), torch.ones(4)) == [["sin", "cat", "cos"]]


def test_complex_arithmetic_does_not_fuse():
    assert found(lambda x: x.sin().cos(), torch.ones(4, dtype=torch.complex64)) == []


def test_views_join_a_region_but_do_not_make_one():
    assert found(lambda x: x.view(2, 2).sin().permute(1, 0), torch.ones(4)) == []
    assert found(lambda x: x.sin().view(2, 2).cos(), torch.ones(4)) == [["sin", "view", "cos"]]


def test_getitem_between_fusible_nodes_leaves_one_region():
    def fn(x):
        variance, mean = torch.var_mean(x.sin(), dim=1)
        return torch.split_with_sizes(variance + mean, [1, 3])[1].cos()

    x = torch.randn(4, 4)
    gm = trace(fn, x)
    (region,) = check_regions(Host("overlap"), gm, x)
    assert ops_of(region.nodes) == ops_of(gm.graph.nodes)
    assert any(node.target is operator.getitem for node in region.nodes)


def test_the_regions_of_a_training_step_are_sound_forward_and_backward():
    def fn(x, w):
        return (x.sin().cos() @ w).tanh().softmax(-1)

    inputs = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    regions = check_regions(Host("overlap"), fn, *inputs)
    assert len({region.nodes[0].graph for region in regions}) == 2


def test_a_constant_does_not_break_a_run():
    constant = torch.ones(4)
    assert found(lambda x: x.sin() * constant, torch.ones(4), mode="real") == [["sin", "mul"]]


def test_parts_on_both_sides_of_a_write_take_the_write_in():
    def fn(x):
        a = x * 2
        x[:1].add_(1)
        return a + x

    assert found(fn, torch.ones(4)) == [["mul", "slice", "add_", "add"]]


def output_and_view(x):
    y = x.sin().cos()
    return y, y.view(10, 100)


def in_place(x):
    x.copy_(x.sin().cos())


X, TABLE, ROW = torch.ones(1000), torch.ones(1000, 10), torch.zeros(1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("fn", "inputs", "size"),
    [
        (lambda x: x[:10].sin().cos(), [X], 80),
        (lambda table, row: torch.embedding(table, row).sin(), [TABLE, ROW], 88),
        (output_and_view, [X], 8000),
        (lambda x: x.sin() * x, [X], 8000),
        (lambda x: x.sin()[:10].cos(), [X], 80),
        (lambda x: x[::2].sin().cos(), [X], 4000),
        (lambda x: x[:10].sin() * x[10:20], [X], 120),
        (lambda x: x[:600].sin() * x[400:], [X], 6400),
        (lambda x: x.view(10, 100).sin().view(-1) * x, [X], 8000),
        (lambda x: x[:1].expand(1000).sin().cos(), [X], 4004),
        (lambda x: x.sin().sum(), [X], 4004),
        (lambda x: aten.copy(x, x[:1]).sin(), [X], 4004),
        (lambda x: torch.var_mean(x.sin())[0], [X], 4004),
        (lambda x: x.sin().cos(), [X.half()], 4000),
        (lambda x: x.sin().cos(), [X[:0]], 0),
        (in_place, [X], 8000),
    ],
)
def test_cost_is_the_bytes_that_cross_the_boundary(fn, inputs, size):
    gm = trace(fn, *inputs)
    nodes = [node for node in gm.graph.nodes if node.op == "call_function"]
    assert sum(traffic(nodes)) == size
    assert [region.bytes for region in detect(gm)] == [size]


def test_a_result_of_a_library_kernel_is_read_not_written():
    gm = trace(lambda x: torch.linalg.qr(x)[0].sin().cos(), TABLE)
    assert [region.bytes for region in detect(gm)] == [80_000]


def test_time_is_bytes_over_bandwidth_with_no_gpu_and_no_triton(monkeypatch):
    gm = trace(lambda x: x.sin().cos(), X)
    detect(gm)  # loads Inductor, which looks for Triton
    monkeypatch.setitem(sys.modules, "triton", None)
    assert detect(gm)[0].seconds == pytest.approx(8000 / 20e9)
    assert detect(gm, memory_gb_s=4)[0].seconds == pytest.approx(8000 / 4e9)


def test_symbolic_sizes_count_at_their_hints_and_add_no_guard():
    def fn(x, y):
        rows = x.shape[0] * 2
        return x.sin().view(rows, -1).cos(), y.exp().view(rows, -1).log()

    gm = trace(fn, torch.ones(10, 100), torch.ones(10, 100), mode="symbolic")
    env = next(iter(gm.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = len(env.guards)
    assert [region.bytes for region in detect(gm)] == [8000, 8000]
    assert len(env.guards) == guards


def test_a_size_that_depends_on_data_is_guessed_within_its_range():
    gm = trace(lambda x: (x.nonzero() + 1) * 2, torch.ones(10), mode="symbolic")
    (region,) = detect(gm)
    assert ops_of(region.nodes) == ["add", "mul"]
    assert 0 < region.bytes <= 2 * 8 * 1024

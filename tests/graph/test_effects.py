"""The one effect analysis, and that its users agree."""

import pytest
import torch
import torch.nn.functional as F

from fxgraft import graph
from fxgraft.graph import Effect, may_draw, never_draws
from fxgraft.testing import Host
from support.graphs import trace

aten, c10d = torch.ops.aten, torch.ops._c10d_functional


@torch.library.custom_op("effects::plain", mutates_args=())
def plain(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("effects::exchange", mutates_args=())
def exchange(x: torch.Tensor, group_name: str) -> torch.Tensor:
    return x.clone()


plain.register_fake(torch.empty_like)
exchange.register_fake(lambda x, group_name: torch.empty_like(x))


def batch_norm(training):
    return lambda x, s: aten.native_batch_norm(x, None, None, s, s, training, 0.1, 1e-5)


def attention(p):
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    return lambda x, s: flash(*[x[None, None]] * 3, p)


CASES = {
    "sin": (lambda x, s: x.sin(), Effect.NONE),
    "add_": (lambda x, s: x.add_(1), Effect.WRITES),
    "batch norm in training": (batch_norm(True), Effect.WRITES),
    "batch norm in evaluation": (batch_norm(False), Effect.NONE),
    "dropout": (lambda x, s: aten.native_dropout(x, 0.5, True), Effect.RANDOM),
    "dropout in evaluation": (lambda x, s: aten.native_dropout(x, 0.5, False), Effect.NONE),
    "attention with no dropout": (attention(0.0), Effect.NONE),
    "assertion": (lambda x, s: aten._assert_async.msg(x.sum(), "no"), Effect.ASSERTS),
    "print": (lambda x, s: aten._print("hello"), Effect.SIDE_EFFECT),
    "all_reduce": (lambda x, s: c10d.all_reduce(x, "sum", "0"), Effect.COMMUNICATES),
    "wait": (lambda x, s: c10d.wait_tensor(x), Effect.WAITS),
    "custom": (lambda x, s: plain(x), Effect.OPAQUE),
    "custom with a group": (lambda x, s: exchange(x, "0"), Effect.OPAQUE | Effect.COMMUNICATES),
}


def unused(case):
    def fn(x, s):
        CASES[case][0](x, s)
        return s + 1

    return trace(fn, torch.ones(4, 4), torch.ones(4))


def effects_in(gm):
    return {graph.effect_of(node) for node in gm.graph.nodes} - {Effect.NONE}


@pytest.mark.parametrize("case", CASES)
def test_an_op_has_its_effect_and_is_dropped_only_if_it_has_none(case):
    gm, effect = unused(case), CASES[case][1]
    assert effects_in(gm) == {effect} - {Effect.NONE}
    Host("patterns", options={"patterns.remove_dead_code": True}).run(gm)
    assert effects_in(gm) == {effect} - {Effect.NONE, Effect.OPAQUE}


def test_a_read_of_the_statistics_stays_behind_batch_norm_whose_results_are_fresh():
    gm = unused("batch norm in training")
    _, statistics, norm, result, *_, read, _ = gm.graph.nodes
    assert graph.written(norm) == [statistics] * 2 and graph.aliased(result) is None
    assert graph.ordering_edges(gm)[read] == [norm]


def test_a_higher_order_op_has_the_effects_of_its_bodies():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: F.dropout(x), lambda x: x.sin(), (x,))

    gm = Host().trace(fn, torch.ones(3), stage="joint")
    assert effects_in(gm) == {Effect.OPAQUE | Effect.RANDOM}


def test_an_unknown_function_may_do_anything():
    fx = torch.fx.Graph()
    assert graph.effect_of(fx.call_function(lambda: None)) == Effect.UNKNOWN


def test_views_share_an_owner_and_only_real_reads_count():
    def fn(x):
        a = x.sin()
        first, second = a.t().split(2)
        return first.cos(), second.exp()

    nodes = {node.name: node for node in trace(fn, torch.ones(4, 4)).graph.nodes}
    owner = graph.owners(nodes.values())
    assert owner[nodes["getitem_1"]] is nodes["sin"] and owner[nodes["cos"]] is nodes["cos"]
    assert graph.readers(nodes.values(), owner)[nodes["sin"]] == [nodes["cos"], nodes["exp"]]
    assert nodes["getitem"] in graph.views_of(nodes["sin"])


@torch.library.custom_op("effects_tests::steady", mutates_args=())
def steady(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("effects_tests::undeclared", mutates_args=())
def undeclared(x: torch.Tensor) -> torch.Tensor:
    return x + 1


for _op in (steady, undeclared):
    _op.register_fake(torch.empty_like)
never_draws(torch.ops.effects_tests.steady.default)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (torch.sin, False),
        (torch.rand_like, True),
        (lambda x: torch.native_dropout(x, 0.5, False), False),
        (undeclared, True),
        (steady, False),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), False),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, lambda y: undeclared(y), (x,)), True),
    ],
)
def test_a_node_may_draw_if_it_is_random_or_runs_a_custom_op_that_does_not_deny_it(fn, expected):
    assert any(map(may_draw, trace(lambda x: fn(x), torch.ones(4)).graph.nodes)) == expected


def test_an_op_may_draw_if_any_call_of_it_may():
    ops = torch.ops.aten.native_dropout, torch.ops.effects_tests.undeclared, torch.ops.aten.sin
    assert [may_draw(op.default) for op in ops] == [True, True, False]

import sys

import pytest
import torch
from torch.fx import Graph, GraphModule

from fxgraft.testing import Host
from fxgraft_patterns.tidy import reorder_for_locality
from support.graphs import trace

aten = torch.ops.aten
REORDER = {"patterns.reorder_for_locality": True}


def ops(gm):
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    return [node.target.overloadpacket.__name__ for node in calls]


def reordered(fn, *inputs):
    gm = trace(fn, *inputs)
    Host("patterns", options=REORDER).run(gm)
    return gm


def test_a_producer_moves_to_just_before_its_first_user():
    def model(x):
        early = x.sin().exp()
        middle = x.cos().abs()
        return (middle.sqrt() * early).neg() + early

    gm = reordered(model, torch.ones(2))
    assert ops(gm) == ["cos", "abs", "sqrt", "sin", "exp", "mul", "neg", "add"]


def test_nothing_moves_across_a_mutation():
    def model(x):
        y = x * 2
        x.add_(1)
        return y + 0

    assert reordered(model, torch.ones(1))(torch.ones(1)).item() == 2


def all_reduce(x):
    return torch.ops._c10d_functional.all_reduce(x, "sum", "0")


@pytest.mark.parametrize("barrier", [torch.rand_like, all_reduce])
def test_random_ops_and_collectives_keep_their_order_and_are_not_crossed(barrier):
    def model(x):
        y = x.sin()
        first, second = barrier(x), barrier(x)
        return second.cos() + first + y

    gm = trace(model, torch.ones(2))
    before = [node.name for node in gm.graph.nodes]
    Host("patterns", options=REORDER).run(gm)
    assert [node.name for node in gm.graph.nodes] == before


def test_reordering_is_linear_in_the_users_of_a_node():
    def lines_run(users):
        graph = Graph()
        hub = graph.call_function(aten.sin.default, (graph.placeholder("x"),))
        graph.output([graph.call_function(aten.cos.default, (hub,)) for _ in range(users)][::-1])
        gm, count, previous = GraphModule({}, graph), [0], sys.gettrace()

        def tick(*_):
            count[0] += 1
            return tick

        class Silent:
            def remark(self, *args): ...

        sys.settrace(tick)
        try:
            assert reorder_for_locality(gm, Silent())
        finally:
            sys.settrace(previous)
        return count[0]

    assert lines_run(8000) < 8.5 * lines_run(1000)


def test_dead_code_goes_before_the_sweeps_but_effects_stay():
    def model(a, c):
        product = a @ a
        product.sin().cos(), torch.rand_like(a), c.add_(1)
        return product + c

    gm = trace(model, torch.ones(20, 20), torch.ones(20, 20))
    Host("patterns", options={"patterns.remove_dead_code": True}).run(gm)
    assert ops(gm) == ["rand_like", "add_", "addmm"]

"""What the model of a plan holds from the forward to the backward, and what it stores."""

import torch

from fxgraft.graph import timeline
from support.graphs import trace

X = torch.randn(64, 64)


def joint(fn, last_of_forward, *inputs):
    graph = trace(fn, *inputs).graph
    [last] = (node for node in graph.nodes if node.name == last_of_forward)
    for node in graph.nodes:
        node.meta["autograd_backward"] = node > last
    return graph


def test_a_forwards_last_operands_are_not_held_for_the_backwards_first_kernel():
    def step(x, w, upstream):
        return (x @ w).sum(1), (upstream * x) @ w

    planned = timeline(joint(step, "sum_1", X, X.clone(), X.clone()), stored="planned")
    [product] = (each for each in planned.allocations if each.name == "mm")
    assert product.last < planned.backward_starts


def test_a_mask_is_not_stored_beside_the_value_that_it_is_made_of():
    def backward(x, w):
        hidden = x @ w
        mask = hidden > 0
        later = torch.where(mask, hidden, 0.0) @ w
        return torch.where(mask, later, 0.0) * hidden

    planned = timeline(trace(backward, X, X.clone()).graph, stored="planned")
    assert "gt" not in {each.name for each in planned.allocations}

"""Whole steps through every stage, beside other passes and ``verify``, with no generated code."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxgraft.measure import peak_memory
from fxgraft.testing import Host, check_remat

X = torch.randn(256, 16)


def whole_step(blocks, dropout=0.0):
    weights = [(torch.randn(16, 16) / 4).requires_grad_() for _ in range(blocks)]

    def block(x, weight):
        return F.dropout((x @ weight).sin(), dropout).tanh().exp()

    def step(x):
        for weight in weights:
            x = checkpoint(block, x, weight, use_reentrant=False)
        return torch.autograd.grad(x.square().mean(), weights)

    return step


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_the_gradients_are_eagers_and_fewer_bytes_are_live(dropout):
    before, after = check_remat(Host("remat"), whole_step(4, dropout), X)
    assert after < 0.8 * before


def test_reordering_for_locality_does_not_undo_the_saving():
    step = whole_step(6)

    def peak(reorder):
        host = Host("remat", "patterns", options={"patterns.reorder_for_locality": reorder})
        run = host.compile(step, fullgraph=True)
        torch.testing.assert_close(run(X), step(X))
        return peak_memory(lambda: run(X))

    assert peak(True) <= peak(False)


@pytest.mark.parametrize(
    ("fallback_random", "repeated", "count"),
    [(False, "inductor_random", 4), (True, "fxgraft_remat.replay", 2)],
)
def test_verify_raises_no_false_alarm_on_a_repeated_draw(fallback_random, repeated, count):
    host = Host("remat", options={"verify": True, "inductor.fallback_random": fallback_random})
    x = torch.randn(512, 16)  # a smaller mask would be saved
    gm = host.trace(whole_step(2, dropout=0.25), x, stage="schedule")
    host.run(gm, "schedule")
    assert sum(repeated in str(node.target) for node in gm.graph.nodes) == count
    assert [(remark.plugin, remark.status) for remark in host.remarks] == [("remat", "applied")] * 3


def test_the_kit_gives_a_repeated_draw_the_forwards_numbers():
    weight = torch.randn_like(X, requires_grad=True)

    def step(x):
        y = checkpoint(lambda x: F.dropout(x * weight, 0.5), x, use_reentrant=False)
        return y.detach(), *torch.autograd.grad(y.sum(), weight)

    y, gradient = Host("remat").compile(step, fullgraph=True)(X)
    torch.testing.assert_close(gradient * weight, y)

"""A graph that takes tensor subclasses gets further plans like any other."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import fxgraft
from fxgraft.measure import MIB, peak_memory
from support.budgets import budgeted, figures
from support.subclasses import assert_same


def block(x, w):
    for _ in range(4):
        x = (x @ w).sin()
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_step_of_sharded_blocks_settles_on_a_faster_plan(mesh, dynamic):
    compiled = budgeted(block, 64 * MIB, dynamic)
    w = DTensor.from_local(torch.randn(64, 64) / 8, mesh, [Replicate()]).requires_grad_()

    data = {rows: torch.randn(rows, 64) for rows in (2048, 1024)}

    def step(block, rows):
        x = DTensor.from_local(data[rows], mesh, [Shard(0)])
        y = block(block(x.requires_grad_(), w), w)
        return torch.autograd.grad(y.to_local().square().mean(), [x, w])

    with fxgraft.record() as report:
        for rows in (2048, 2048, 1024)[: 2 + dynamic]:
            assert_same(step(compiled, rows), step(block, rows))
    assert "cannot compile" not in str(report) and figures(report.remarks, "seconds")[-1] == 0
    assert peak_memory(lambda: step(compiled, 2048)) <= figures(report.remarks, "peak_bytes")[0]

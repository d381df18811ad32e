"""A plan has its chunk size and FLOPs, copies only its own loss, and leaves the graph alone."""

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.loss_heads import Custom
from fxgraft.testing import Host, plugin
from fxgraft_chunking.options import Options
from fxgraft_chunking.plan.planner import Planner
from fxgraft_chunking.plan.seeds import candidates
from support.losses import DIM, OPTIONS, ROWS, VOCAB, assert_matches_eager, assert_same, strategies

MATMUL_FLOPS = 2 * ROWS * DIM * VOCAB


def heads(count, join):
    """A chain of layers with a shifted loss after each."""

    def forward(self, x, y):
        losses = []
        for layer, head in zip(self.layers, self.heads):
            x = x + layer(x).tanh()
            logits = head(x).view(4, -1, VOCAB)[:, :-1]
            losses.append(F.cross_entropy(logits.transpose(1, 2), y[:, 1:]))
        return join(losses)

    def linears(width):
        return torch.nn.ModuleList(torch.nn.Linear(DIM, width) for _ in range(count))

    module = Custom(forward, layers=linears(DIM), heads=linears(VOCAB))
    return module, (torch.randn(ROWS, DIM), torch.randint(VOCAB, (4, ROWS // 4)))


def plans_for(module, inputs, strategy="auto"):
    options, plans = Options(OPTIONS["chunking.chunk_bytes"], strategy), []

    def plan_all(gm, ctx):
        def state():
            return [(n, n.args, n.kwargs, list(n.users), dict(n.meta)) for n in gm.graph.nodes]

        before, planner = state(), Planner(gm.graph, ctx, options)
        plans.extend(map(planner.plan, candidates(gm.graph)))
        assert state() == before

    probe = plugin("probe", fxgraft.Pass("probe", plan_all, "joint", before=["chunking"]))
    Host(probe, "chunking").compile(module)(*inputs)
    return plans


@pytest.mark.parametrize(("strategy", "matmuls"), [("deferred", 3), ("recompute", 4)])
def test_a_plan_gives_its_rows_and_flops(strategy, matmuls):
    [plan] = plans_for(*heads(1, sum), strategy)
    assert (plan.flops, plan.extra_flops) == (matmuls * MATMUL_FLOPS, (matmuls - 3) * MATMUL_FLOPS)
    assert plan.chunk_rows == 7


def test_what_a_plan_copies_does_not_grow_with_the_number_of_losses():
    few, many = (
        max(len(plan.excerpt.graph.nodes) for plan in plans_for(*heads(count, sum)))
        for count in (2, 5)
    )
    assert many == few


@pytest.mark.parametrize(
    "join",
    [sum, lambda losses: sum(losses).square(), lambda losses: torch.stack(losses).logsumexp(0)],
    ids=["sum", "square", "logsumexp"],
)
def test_each_of_several_losses_gets_a_loop(join):
    module, inputs = heads(3, join)
    with fxgraft.record() as report:
        assert_matches_eager("fp32", module, inputs, Host(options=OPTIONS).compile(module))
    assert strategies(report) == ["deferred scale"] * 3


def test_a_row_index_that_depends_on_the_data_is_declined():
    def loss(x, w, index):
        return (x @ w.T).view(4, -1, VOCAB).select(1, index.item()).logsumexp(-1)

    inputs = torch.randn(ROWS, DIM), torch.randn(VOCAB, DIM), torch.tensor(-2)
    with fxgraft.record() as report:
        assert_same(Host(options=OPTIONS).compile(loss, fullgraph=True)(*inputs), loss(*inputs))
    assert [remark.status for remark in report.remarks] == ["declined"]


def test_a_loop_that_would_swap_two_random_ops_is_declined_and_undone():
    def scores(x, w):
        logits = x @ w.T
        first = torch.poisson(logits.mean(-1).sigmoid())
        return first, (logits * torch.rand(ROWS, 1)).amax(-1)

    inputs, results = (torch.randn(ROWS, DIM), torch.randn(VOCAB, DIM)), []
    with torch._inductor.config.patch(fallback_random=True), fxgraft.record() as report:
        for call in (Host(options=OPTIONS).compile(scores), scores):
            torch.manual_seed(1)
            results.append(call(*inputs))
    assert_same(*results)
    [remark] = report.remarks
    assert remark.status == "declined" and "reorder random ops" in remark.message

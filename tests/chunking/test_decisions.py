"""What is chunked, what is left alone, and what the report says."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fxgraft
from cases.loss_heads import HEADS, TRAPS, Head, _flat, run
from fxgraft.testing import Host, plugin
from support.losses import DIM, OPTIONS, ROWS, VOCAB, assert_matches_eager, assert_same, strategies


def remarks_for(module, inputs, **options):
    with fxgraft.record() as report:
        assert_matches_eager(
            "fp32", module, inputs, Host(options=OPTIONS | options).compile(module)
        )
    return report.remarks


def by_default(rows, width, vocab):
    """The remarks with default options, on fake tensors."""
    with FakeTensorMode():
        inputs = torch.empty(rows, width), torch.empty(vocab, width), torch.zeros(rows).long()
        loss = lambda x, w, y: (F.cross_entropy(x @ w.T, y),)  # noqa: E731
        gm = make_fx(loss, select_decomp_table())(*inputs)
    return Host("chunking").run(gm, "joint")


@pytest.mark.parametrize(
    ("rows", "width", "vocab", "chunk_rows"),
    [(4096, 256, 32768, 256), (2048, 768, 50257, 333), (16384, 4096, 32000, 1024)],
)
def test_the_default_chunk_grows_with_the_models_width(rows, width, vocab, chunk_rows):
    [remark] = by_default(rows, width, vocab)
    assert remark.data["chunk_rows"] == chunk_rows
    assert remark.data["saved_bytes"] == pytest.approx((rows - chunk_rows) * vocab * 4, rel=0.02)


def test_small_logits_are_left_alone_by_default():
    assert by_default(512, 64, 1000) == []


def test_the_report_gives_the_strategy_the_size_the_saving_and_the_line():
    [remark] = remarks_for(*HEADS["plain_ce"](ROWS, DIM, VOCAB))
    assert remark.data == {
        "strategy": "deferred scale",
        "chunk_rows": 7,
        "chunk_bytes": 7 * VOCAB * 4,
        "saved_bytes": pytest.approx((ROWS - 7) * VOCAB * 4, rel=0.25),
    }
    assert "deferred scale, in chunks of 7 rows" in remark.message and "saves" in remark.message
    assert "loss_heads.py:" in remark.source


@pytest.mark.parametrize(
    "rest",
    [
        lambda z, w: (z.relu() @ w).square().mean(),
        lambda z, w: F.layer_norm(z, (VOCAB,)),
    ],
    ids=["mlp", "normalised"],
)
def test_a_large_matmul_that_is_no_loss_is_left_alone_in_silence(rest):
    inputs = _flat(ROWS, DIM, VOCAB)[0], torch.randn(VOCAB, DIM)
    module = Head(DIM, VOCAB, rest)
    with fxgraft.record() as report:
        assert_same(Host(options=OPTIONS).compile(module)(*inputs), module(*inputs))
    assert not report.remarks


def test_ops_across_rows_and_columns_are_declined_with_the_op_and_line():
    module = Head(DIM, VOCAB, lambda z, y: F.cross_entropy(z.cumsum(0).cumsum(1), y))
    [remark] = remarks_for(module, _flat(ROWS, DIM, VOCAB))
    assert remark.status == "declined" and "aten.cumsum" in remark.message
    assert "test_decisions.py:" in remark.source


def test_a_gather_across_rows_is_chunked():
    remarks = remarks_for(*TRAPS["gather_across_rows"](ROWS, DIM, VOCAB))
    assert remarks[-1].status == "applied"


@pytest.mark.parametrize(
    "mixed",
    [
        lambda z: z.cumsum(0),
        lambda z: z.flip(0),
        lambda z: z.roll(1, 0),
        lambda z: z - z.flip(0),
        lambda z: torch.cat([z[1:] - z[:-1], z[:1]]),
        lambda z: torch.cat([z[32:], z[:32]]),
        lambda z: z.reshape(VOCAB, ROWS).T,
        lambda z: z - z.mean(0),
        lambda z: z / z.std(),
        lambda z: z.softmax(0),
        lambda z: z + z[0],
        lambda z: z + z[:, :ROWS].T.sum(-1, keepdim=True),
        lambda z: z.view(4, -1, VOCAB).mean(1).repeat(ROWS // 4, 1),
        lambda z: z * z.sum(-1).cumsum(0)[:, None].tanh(),
        lambda z: z.tril(),
    ],
)
def test_a_loss_that_mixes_rows_is_right_and_reported(mixed):
    module = Head(DIM, VOCAB, lambda z, y: F.cross_entropy(mixed(z), y))
    assert remarks_for(module, _flat(ROWS, DIM, VOCAB))


@pytest.mark.parametrize(
    ("trap", "op"),
    [("amax", "amax"), ("squared", "mul"), ("plus_constant", "add"), ("tanh", "tanh")],
)
def test_a_refused_scale_is_reported_and_recomputed_or_declined_on_request(trap, op):
    case = TRAPS[f"grad_{trap}"](ROWS, DIM, VOCAB)
    declined, applied = remarks_for(*case)
    assert f"aten.{op}" in declined.message and applied.data["strategy"] == "recompute"
    [declined] = remarks_for(*case, **{"chunking.strategy": "deferred"})
    assert declined.status == "declined" and f"aten.{op}" in declined.message


def test_scale_rules_are_asked_in_order_and_only_about_scaled_inputs():
    asked = []

    def spy(node, scales):
        asked.append(list(node.graph.nodes).index(node))
        assert scales and set(scales) <= set(node.all_input_nodes)

    remarks_for(*HEADS["z_loss"](ROWS, DIM, VOCAB), plugins=[plugin("spy", propagate_scale=spy)])
    assert len(asked) > 5 and asked == sorted(set(asked))


def test_dropout_on_the_logits_is_declined():
    module = Head(DIM, VOCAB, lambda z, y: F.cross_entropy(F.dropout(z), y))
    with torch._inductor.config.patch(fallback_random=True), fxgraft.record() as report:
        run(module, _flat(ROWS, DIM, VOCAB), Host(options=OPTIONS).compile(module))
    [remark] = report.remarks
    assert remark.status == "declined" and "random" in remark.message


def test_random_row_weights_keep_their_draws():
    def loss(z, y):
        rows = F.cross_entropy(z, y, reduction="none")
        return rows.mean() * torch.rand(()) + (rows * torch.rand(ROWS)).mean()

    module, inputs, results = Head(DIM, VOCAB, loss), _flat(ROWS, DIM, VOCAB), []
    with torch._inductor.config.patch(fallback_random=True), fxgraft.record() as report:
        for call in (module, Host(options=OPTIONS).compile(module)):
            torch.manual_seed(1)
            results.append(run(module, inputs, call, upstream=-2.5))
    assert_same(*results)
    assert strategies(report)


@pytest.mark.parametrize("strategy", ["deferred", "recompute"])
def test_a_buffer_that_the_loss_reads_and_then_updates(strategy):
    def loss(z, y, centre):
        result = F.cross_entropy(z - centre, y)
        centre.lerp_(z.detach().mean(0) + torch.arange(VOCAB), 0.5)
        return result

    module, inputs, centres = Head(DIM, VOCAB, loss), _flat(ROWS, DIM, VOCAB), torch.zeros(2, VOCAB)
    ours, eagers = centres[0].clone(), centres[1].clone()
    with fxgraft.record() as report:
        compiled = Host(options=OPTIONS | {"chunking.strategy": strategy}).compile(module)
        actual = run(module, (*inputs, ours), compiled)
    assert_same((actual, ours), (run(module, (*inputs, eagers)), eagers))
    assert strategies(report)


def test_an_update_that_does_not_wait_for_the_loss_still_comes_after_it():
    def loss(z, y, offset):
        result = (z * offset).amax(-1)
        offset.add_(1)
        return result

    module, inputs = Head(DIM, VOCAB, loss), _flat(ROWS, DIM, VOCAB)
    ours, eagers = torch.ones(VOCAB), torch.ones(VOCAB)
    with torch.no_grad(), fxgraft.record() as report:
        actual = Host(options=OPTIONS).compile(module)(*inputs, ours)
        assert_same((actual, ours), (module(*inputs, eagers), eagers))
    assert strategies(report)


def test_logits_that_leave_a_training_graph_with_no_loss_get_a_hint():
    def loss(z, y):
        torch._dynamo.graph_break()
        return F.cross_entropy(z, y)

    [remark] = remarks_for(Head(DIM, VOCAB, loss), _flat(ROWS, DIM, VOCAB))
    assert remark.status == "declined" and "graph break" in remark.message

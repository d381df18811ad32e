"""Rows that add nothing to any result are left out of every matmul, and no other row is."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.loss_heads import IGNORE, Head, _batched, _selected, run
from cases.wide_programs import select_then_project
from fxgraft.measure import peak_memory
from fxgraft.testing import Host
from support.losses import DIM, OPTIONS, ROWS, VOCAB, assert_same, matmul_flops, strategies

MATMUL = 2 * ROWS * DIM * VOCAB


def ce(z, y, **how):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **how)


def log_probs(z, y):
    return _selected(z, y.clamp(min=0))


def by_hand(z, y):
    return z.gather(-1, y.clamp(min=0)[..., None])[..., 0] - z.logsumexp(-1)


SKIPS = {
    "ignore_index": ce,
    "smoothed and weighted": lambda z, y: ce(
        z, y, label_smoothing=0.1, weight=torch.arange(VOCAB) + 1.0
    ),
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1].transpose(1, 2), y[:, 1:]),
    "per row": lambda z, y: ce(z, y, reduction="none"),
    "squared": lambda z, y: ce(z, y).square(),
    "times a float mask": lambda z, y: (log_probs(z, y) * (y >= 0).float()).sum(),
    "times an integer mask": lambda z, y: (log_probs(z, y) * (y >= 0).long()).mean(),
    "masked_fill": lambda z, y: log_probs(z, y).exp().masked_fill(y < 0, 0).sum(),
    "masked after an exponential": lambda z, y: (log_probs(z, y).exp() * (y >= 0)).mean(),
    "preferences": lambda z, y: F.logsigmoid((log_probs(z, y) * (y >= 0)).sum(-1).diff()).mean(),
    "a wide mask": lambda z, y: (z.log_softmax(-1).square() * (y >= 0)[..., None]).mean(),
    "logsumexp by hand": lambda z, y: torch.where(y >= 0, by_hand(z, y), 0).sum(),
}
KEEPS = {
    "a z-loss on every row": lambda z, y: ce(z, y) + z.logsumexp(-1).square().mean(),
    "a metric on every row": lambda z, y: (ce(z, y), z.detach().amax(-1)),
    "returned logits": lambda z, y: (ce(z, y), z),
    "the other branch": lambda z, y: ce(z, y) + torch.where(y >= 0, 0, log_probs(z, y)).sum(),
    "a mask that needs the logits": lambda z, y: (log_probs(z, y) * (z.amax(-1) > 1)).sum(),
}


def half_ignored(loss, **options):
    module, (x, y) = Head(DIM, VOCAB, loss, bias=True), _batched(ROWS, DIM, VOCAB)
    y[:, 1::2] = IGNORE
    return module, (x, y), Host(options=OPTIONS | options).compile(module)


@pytest.mark.parametrize("strategy", ["auto", "recompute"])
@pytest.mark.parametrize("name", SKIPS | KEEPS)
def test_rows_are_skipped_just_where_they_do_not_count(name, strategy):
    module, inputs, call = half_ignored((SKIPS | KEEPS)[name], **{"chunking.strategy": strategy})
    with fxgraft.record() as report:
        assert_same(run(module, inputs, call, -2.5), run(module, inputs, upstream=-2.5))
    matmuls = 3 if strategies(report) == ["deferred scale"] else 4
    share = matmul_flops(lambda: run(module, inputs, call)) / (matmuls * MATMUL)
    assert share <= 0.5 if name in SKIPS else share == 1


def test_the_option_turns_it_off():
    module, inputs, call = half_ignored(ce, **{"chunking.skip_rows": False})
    run(module, inputs, call)
    assert matmul_flops(lambda: run(module, inputs, call)) == 3 * MATMUL


@pytest.mark.parametrize("spoiled", [math.nan, math.inf])
def test_a_hidden_state_that_is_not_finite_is_never_skipped(spoiled):
    module, (x, y), call = half_ignored(ce)
    x.detach()[2, 1, 3] = spoiled
    ours, eagers = run(module, (x, y), call), run(module, (x, y))
    assert eagers[1]["proj.weight"].isnan().all()
    torch.testing.assert_close(ours, eagers, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_compiled_graph_serves_any_number_of_labels(dtype):
    module = Head(DIM, VOCAB, lambda z, y: ce(z.float(), y, reduction="sum")).to(dtype)
    x, labels = _batched(ROWS, DIM, VOCAB)
    x, call = (
        x.detach().to(dtype).requires_grad_(),
        torch.compile(module, backend="fxgraft", options=OPTIONS),
    )
    for count in (ROWS, 30, 1, 0, ROWS - 1):
        y = labels.where(torch.randperm(ROWS).view_as(labels) < count, IGNORE)
        tolerance = 1e-5 if dtype == torch.float32 else 2e-2
        assert_same(run(module, (x, y), call, -2.5), run(module, (x, y), upstream=-2.5), tolerance)


@pytest.mark.gpu
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize(
    "options", [{"chunking.chunk_bytes": "512KiB"}, {}], ids=["cap", "default"]
)
def test_a_row_count_that_depends_on_the_data_is_chunked(options, request):
    rows, vocabulary = 2048, 2048 if options else 16384
    fn, (h, w, y) = select_then_project(rows, 16, vocabulary)
    call = torch.compile(fn, backend="fxgraft", fullgraph=True, options=options)

    def step(fn, y):
        loss = fn(h, w, y)
        return loss, torch.autograd.grad(loss * -2.5, (h, w))

    with fxgraft.record() as report:
        for count in (rows, 700, 1, 0):
            some = y.where(torch.arange(rows).view_as(y) < count, IGNORE)
            assert_same(step(call, some), step(fn, some))
    assert strategies(report) == ["deferred scale"]
    if options or request.config.getoption("device") == "cpu":  # a GPU's default chunk is half
        assert peak_memory(lambda: step(call, y)) <= 0.3 * rows * vocabulary * 4

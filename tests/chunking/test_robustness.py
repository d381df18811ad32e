"""Non-finite gradients, updated weights, threads, other devices, and loops that cannot run."""

import logging
import math
import threading

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.loss_heads import IGNORE, Head, _batched, _flat, run
from fxgraft.inductor import kernels
from fxgraft.measure import peak_memory
from fxgraft.testing import Host, plugin
from fxgraft_chunking.runtime import variants
from fxgraft_chunking.runtime.stages import Stages
from support.losses import DIM, OPTIONS, ROWS, VOCAB, assert_matches_eager, assert_same, strategies

STRATEGIES = {"deferred": "deferred scale", "recompute": "recompute"}
both_strategies = pytest.mark.parametrize("strategy", STRATEGIES)


def compiled(fn, strategy="auto", **kwargs):
    options = OPTIONS | {"chunking.strategy": strategy}
    return torch.compile(fn, backend="fxgraft", options=options, **kwargs)


def interpreted(fn, strategy="auto", **options):
    return Host(options=OPTIONS | {"chunking.strategy": strategy} | options).compile(fn)


@pytest.fixture
def new_kernels():
    variants._variants_of.cache_clear()
    yield
    variants._variants_of.cache_clear()


def shifted_sum(z, y):
    return F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten(), reduction="sum")


def mean_and_sum(z, y):
    total = shifted_sum(z, y)
    return total / (y[:, 1:] != IGNORE).sum(), total


@both_strategies
@pytest.mark.parametrize(
    "loss",
    [shifted_sum, mean_and_sum, lambda z, y: (shifted_sum(z, y), z)],
    ids=["divided outside", "divided inside", "logits returned"],
)
def test_a_batch_with_no_label_has_gradients_of_exactly_zero(loss, strategy):
    module, (x, y) = Head(DIM, VOCAB, loss, bias=True), _batched(ROWS, DIM, VOCAB)
    y.fill_(IGNORE)
    with fxgraft.record() as report:
        result = interpreted(module, strategy)(x, y)
    result = result[0] if isinstance(result, tuple) else result
    result = result if loss is mean_and_sum else result / (y != IGNORE).sum()
    gradients = torch.autograd.grad(result, [x, *module.parameters()])
    assert strategies(report) == [STRATEGIES[strategy]] and result.isnan()
    assert [gradient.count_nonzero() for gradient in gradients] == [0, 0, 0]


@pytest.mark.gpu
@both_strategies
def test_an_upstream_inf_or_nan_reaches_just_the_entries_that_it_does_in_eager(strategy):
    def loss(z, y):
        return shifted_sum(z[..., :-8], y)

    module, (x, y) = Head(DIM, VOCAB, loss, bias=True), _batched(ROWS, DIM, VOCAB - 8)
    y[1], y[2, 5:9] = IGNORE, IGNORE
    call = compiled(module, strategy)
    with fxgraft.record() as report:
        for upstream in (math.inf, -math.inf, math.nan):
            ours, eagers = (run(module, (x, y), fn, upstream)[1] for fn in (call, None))
            assert not ours["input0"][1].any() and not ours["input0"][:, -1].any()
            assert ours["input0"][0, 0].isnan().all() and not ours["proj.weight"][-8:].any()
            # A bias gradient's terms can all have one sign. Then eager has inf, and we have NaN.
            for gradients in (ours, eagers):
                gradients["proj.bias"].nan_to_num_(math.nan, math.nan, math.nan)
            torch.testing.assert_close(ours, eagers, rtol=0, atol=0, equal_nan=True)
    assert strategies(report) == [STRATEGIES[strategy]]


def masked_sum(z, y):
    return (z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0] * (y >= 0)).sum()


@both_strategies
@pytest.mark.parametrize("live", [0, 5])
def test_an_upstream_inf_times_a_mask_of_zeros_is_nan_as_in_eager(strategy, live):
    module, (x, y) = Head(DIM, VOCAB, masked_sum), _batched(ROWS, DIM, VOCAB)
    y[:, live:] = IGNORE
    with fxgraft.record() as report:
        call = interpreted(module, strategy)
        for upstream in (math.inf, -2.5):
            ours, eagers = (run(module, (x, y), fn, upstream)[1] for fn in (call, None))
            assert ours["proj.weight"].isnan().all() == (upstream == math.inf)
            torch.testing.assert_close(ours, eagers, equal_nan=True)
    assert strategies(report) == [STRATEGIES[strategy]]


def test_also_beside_returned_logits_that_get_no_gradient():
    module, (x, y) = (
        Head(DIM, VOCAB, lambda z, y: (masked_sum(z, y), z)),
        _batched(ROWS, DIM, VOCAB),
    )
    call = interpreted(module, "deferred")
    for labels, upstream in [(y, -2.5), (y.clone().fill_(IGNORE), math.inf)]:
        ours, eagers = (
            torch.autograd.grad(fn(x, labels)[0] * upstream, [x, module.proj.weight])
            for fn in (call, module)
        )
        torch.testing.assert_close(ours, eagers, equal_nan=True)
    assert ours[1].isnan().all()


def loop_then_square(z, y):
    picked = [row.log_softmax(-1).gather(-1, t[:, None])[:, 0] for row, t in zip(z, y)]
    return torch.stack(picked).square().mean()


def test_log_probs_from_a_python_loop_feed_a_nonlinear_tail():
    module, inputs = Head(DIM, VOCAB, loop_then_square), _batched(ROWS, DIM, VOCAB)
    with fxgraft.record() as report:
        assert_matches_eager("fp32", module, inputs, interpreted(module))
    assert strategies(report)


@pytest.mark.thorough
def test_a_python_loop_is_chunked_with_default_options():
    module, inputs = Head(16, 4096, loop_then_square), _batched(8192, 16, 4096)
    call = torch.compile(module, backend="fxgraft")
    with fxgraft.record() as report:
        assert_matches_eager("fp32", module, inputs, call)
    assert strategies(report)
    assert peak_memory(lambda: run(module, inputs, call)) <= 0.5 * 8192 * 4096 * 4


@pytest.mark.parametrize(
    ("strategy", "returns_logits", "raises"),
    [("deferred", False, False), ("deferred", True, True), ("recompute", False, True)],
)
def test_weights_that_change_before_the_backward(strategy, returns_logits, raises):
    def loss(z, y):
        return F.cross_entropy(z, y), z if returns_logits else None

    module, (x, y) = Head(DIM, VOCAB, loss), _flat(ROWS, DIM, VOCAB)
    leaves = x, module.proj.weight
    for_old_weights = torch.autograd.grad(module(x, y)[0], leaves)
    result, _ = compiled(module, strategy)(x, y)
    with torch.no_grad():
        module.proj.weight.mul_(2).add_(1)
    if raises:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(result, leaves)
    else:
        assert_same(torch.autograd.grad(result, leaves), for_old_weights)


def test_a_loop_that_cannot_run_is_declined_while_compiling():
    def wrong_rule(node, splits):
        # Right about the result, but it leaves the other operand whole.
        return fxgraft.Split(0) if node.target is torch.ops.aten.atan2.default else None

    module = Head(DIM, VOCAB, lambda z, other: z.atan2(other).sum(-1))
    inputs = torch.randn(ROWS, DIM), torch.randn(ROWS, VOCAB)
    with torch.no_grad(), fxgraft.record() as report:
        call = interpreted(module, plugins=[plugin("wrong", propagate_chunk=wrong_rule)])
        assert_same(call(*inputs), module(*inputs))
    [remark] = report.remarks
    assert remark.status == "declined" and "cannot run" in remark.message
    assert "aten.atan2" in remark.message and remark.source.startswith(__file__)


def mean_logsumexp(x, w):
    return (x @ w.T).logsumexp(-1).mean()


@pytest.mark.usefixtures("new_kernels")
def test_a_kernel_that_fails_to_compile_runs_unfused_and_is_reported(monkeypatch, caplog):
    def refuse(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(kernels.RowKernel, "prepare", refuse)
    inputs = torch.randn(ROWS, DIM), torch.randn(VOCAB, DIM)
    with (
        fxgraft.record() as report,
        caplog.at_level(logging.INFO, "fxgraft"),
        pytest.warns(RuntimeWarning, match="unfused"),
    ):
        assert_same(interpreted(mean_logsumexp)(*inputs), mean_logsumexp(*inputs))
    last = report.remarks[-1]
    assert (last.plugin, last.status, last.stage) == ("chunking", "failed", "run")
    assert "no compiler" in last.message and str(last) in caplog.text


@pytest.mark.usefixtures("new_kernels")
def test_running_out_of_kernel_variants_is_reported_once_to_the_open_blocks_of_any_thread():
    call = Host(options=OPTIONS).compile(mean_logsumexp, dynamic=True)
    inputs = [(torch.randn(ROWS, DIM), torch.randn(VOCAB + i, DIM)) for i in range(12)]
    with fxgraft.record() as closed:
        call(*inputs[0])
    with fxgraft.record() as report:
        worker = threading.Thread(target=lambda: [call(*pair) for pair in inputs])
        worker.start()
        worker.join()
    [remark] = report.remarks
    assert remark.status == "declined" and "unfused" in remark.message
    assert [remark.status for remark in closed.remarks] == ["applied"]
    assert_same(call(*inputs[-1]), mean_logsumexp(*inputs[-1]))


@pytest.mark.usefixtures("new_kernels")
def test_a_warm_call_works_while_another_thread_compiles_a_kernel(monkeypatch):
    call, x = compiled(mean_logsumexp, dynamic=True), torch.randn(ROWS, DIM)
    warm, new, results = torch.randn(VOCAB, DIM), torch.randn(VOCAB + 8, DIM), []
    call(x, warm)
    compute = Stages.compute

    def traced_beside_a_warm_call(*args):
        other = threading.Thread(target=lambda: results.append(call(x, warm)))
        other.start()
        other.join()
        return compute(*args)

    monkeypatch.setattr(Stages, "compute", traced_beside_a_warm_call)
    assert_same(call(x, new), mean_logsumexp(x, new))
    assert_same(results, [mean_logsumexp(x, warm)])


@pytest.mark.parametrize(
    ("loss", "status"),
    [
        (lambda z, y: z.log_softmax(-1)[torch.arange(ROWS), y].mean(), "applied"),
        (lambda z, y: z.log_softmax(-1)[:, y[:4]].mean(), "applied"),
        (lambda z, y: z.log_softmax(-1)[y % ROWS].mean(), "declined"),
    ],
    ids=["a label for each row", "some columns", "some rows"],
)
def test_cpu_labels_may_index_logits_on_another_device(loss, status):
    host = Host("chunking", options={"chunking.chunk_bytes": OPTIONS["chunking.chunk_bytes"]})
    x, w = (torch.empty(n, DIM, device="meta", requires_grad=True) for n in (ROWS, VOCAB))
    result = host.compile(lambda x, w, y: loss(x @ w.T, y))(x, w, torch.zeros(ROWS).long())
    assert [g.shape for g in torch.autograd.grad(result, (x, w))] == [x.shape, w.shape]
    assert host.remarks[-1].status == status

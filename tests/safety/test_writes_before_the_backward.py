"""What chunking, remat and the budget read again is what the forward read. No shield takes part."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft import testing
from support.losses import assert_same

CHUNKS = {"chunking.chunk_bytes": "256KiB"}
WRITES = {
    "in place": lambda t, b, w: (t.lerp_(w, 0.5), b.mul_(2)),
    "through data": lambda t, b, w: (t.data.lerp_(w, 0.5), b.data.mul_(2)),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def distillation(h, w, teacher, bias):
    logits = F.linear(h, w, bias)
    targets = (h.detach() @ teacher.T).softmax(-1)
    return F.kl_div(logits.log_softmax(-1), targets, reduction="batchmean"), logits


def gradients(fn, write, vocabulary=1024, rows=256):
    torch.manual_seed(0)
    h, w, teacher = torch.randn(rows, 16), *torch.randn(2, vocabulary, 16).div(4).unbind()
    leaves = [t.clone().requires_grad_() for t in (h, w, torch.randn(vocabulary))]
    teacher = torch.nn.Parameter(teacher.clone(), requires_grad=False)  # free to save, it seems
    outputs = fn(*leaves[:2], teacher, leaves[2])
    with torch.no_grad():
        write(teacher, leaves[2], leaves[1])
    return torch.autograd.grad(sum(out.sin().mean() for out in outputs), leaves)


def assert_as_eager(compile_all, fn, write, options, **sizes):
    with fxgraft.record() as report:
        found = gradients(compile_all(fn, options | {"disable": ["shields"]}), write, **sizes)
    assert_same(found, gradients(fn, write, **sizes), 1e-4)
    return report.remarks


def strategies(remarks):
    return [remark.data["strategy"] for remark in remarks if "strategy" in remark.data]


@each_write
def test_a_recomputed_loss_reads_the_teacher_that_the_forward_read(write, compile_all):
    options = CHUNKS | {"chunking.strategy": "recompute"}
    remarks = assert_as_eager(compile_all, lambda *a: distillation(*a)[:1], write, options)
    assert strategies(remarks) == ["recompute"]


@each_write
def test_so_does_the_loop_that_returned_logits_cause(write, compile_all):
    remarks = assert_as_eager(compile_all, distillation, write, CHUNKS)
    assert strategies(remarks) == ["deferred scale"]


def layers(h, w, teacher, bias):
    for _ in range(4):
        h = (F.linear(h, w, bias).sin() @ w + (h.detach() @ teacher.T).cos() @ w).tanh()
    return (h,)


@each_write
@pytest.mark.parametrize("vocabulary", [64, 512], ids=["narrow", "wide"])
def test_a_budget(write, vocabulary, compile_all):
    sizes = {"vocabulary": vocabulary, "rows": 1024}
    remarks = assert_as_eager(compile_all, layers, write, {"budget.peak": "min"}, **sizes)
    assert any(remark.plugin == "budget" and remark.status == "applied" for remark in remarks)


@each_write
def test_a_policy_that_recomputes_everything(write, compile_all):
    always = testing.plugin("always", checkpoint_policy=lambda: CheckpointPolicy.MUST_RECOMPUTE)
    remarks = assert_as_eager(compile_all, layers, write, {"plugins": [always]}, rows=64)
    assert any("large input" in remark.message for remark in remarks)

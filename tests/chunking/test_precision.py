"""16-bit losses, measured against fp64, beside eager."""

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from fxgraft.testing import Host
from support.losses import OPTIONS, relative_error, strategies


def gradients(fn, x, w, y, upstream):
    leaves = [t.detach().requires_grad_() for t in (x, w)]
    loss = fn(*leaves, y)
    return torch.autograd.grad(loss, leaves, torch.full_like(loss, upstream))


def upcast(x, w, y):
    logits = x @ w.T
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), y)


def under_autocast(dtype):
    def fn(x, w, y):
        with torch.autocast(x.device.type, dtype=dtype):
            return F.cross_entropy(x @ w.T, y)

    return fn


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fn", "dtype", "upstream", "rows", "vocab", "strategy"),
    [
        (upcast, torch.bfloat16, -2.5, 1024, 256, "deferred scale"),
        (under_autocast(torch.bfloat16), torch.float32, 1 / 3, 1024, 256, "deferred scale"),
        (under_autocast(torch.float16), torch.float32, 65536.0, 4096, 16384, "recompute"),
    ],
    ids=["bf16", "bf16 autocast", "fp16 with a loss scale"],
)
def test_gradients_over_64_chunks_are_as_accurate_as_eagers(
    fn, dtype, upstream, rows, vocab, strategy, request
):
    x, w = torch.randn(rows, 8).to(dtype), (torch.randn(vocab, 8) / 4).to(dtype)
    y = torch.randint(vocab, (rows,))
    options = OPTIONS | {"chunking.chunk_bytes": rows // 64 * vocab * 4}
    if request.config.getoption("device") == "cpu":
        call = Host(options=options).compile(fn)
    else:
        call = torch.compile(fn, backend="fxgraft", options=options)
    with fxgraft.record() as report:
        ours = gradients(call, x, w, y, upstream)
    assert strategies(report) == [strategy]
    truth = gradients(upcast, x.double(), w.double(), y, upstream)
    for mine, eagers, true in zip(ours, gradients(fn, x, w, y, upstream), truth):
        # Two roundings of the same size differ by a few percent from sample to sample.
        assert relative_error(mine, true) <= 1.05 * relative_error(eagers, true)


def test_a_summed_fp16_loss_does_not_overflow_before_it_is_scaled_down():
    def fn(x, w, y):
        return F.cross_entropy((x @ w.T).float(), y, reduction="sum")

    x, w = torch.full((256, 1), 300.0).half(), torch.zeros(512, 1).half()
    with fxgraft.record() as report:
        _, weight = gradients(
            Host(options=OPTIONS).compile(fn), x, w, torch.zeros(256).long(), 1 / 256
        )
    assert strategies(report) == ["recompute"] and weight[0, 0].item() == -299.5

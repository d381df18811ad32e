import pytest
import torch

from support.shields import assert_mended, assert_right


def under_autocast(fn):
    """The gradient of the second weight, which no 16-bit op touches."""

    def program(compile_):
        x, w = torch.randn(8, 8), torch.randn(8, 8, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            out = compile_(fn)(x, w)
        out.float().square().sum().backward()
        return w.grad

    return program


@pytest.mark.seam
def test_a_float32_router():
    def router(x, w):
        with torch.autocast("cpu", enabled=False):
            return (x @ w).softmax(-1)

    assert_mended(under_autocast(router), "stay in float32")


def test_an_op_that_autocast_runs_in_float32():
    assert assert_right(under_autocast(lambda x, w: torch.linalg.inv(w + 5 * torch.eye(8))))


def test_a_custom_function_that_casts_its_inputs():
    class Exact(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
        def forward(ctx, x, w):
            ctx.save_for_backward(x)
            return x @ w

        @staticmethod
        def backward(ctx, gradient):
            return None, ctx.saved_tensors[0].T @ gradient

    assert_right(under_autocast(lambda x, w: Exact.apply(x, w) * 2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: x @ w,
        lambda x, w: torch.cond(x.sum() > 0, lambda w: x @ w, lambda w: w @ x, (w,)),
        lambda x, w: torch.compiler.nested_compile_region(lambda x, w: x @ w)(x, w),
    ],
    ids=["plain", "cond", "region"],
)
def test_16_bit_work_is_as_it_was(fn):
    assert not assert_right(under_autocast(fn))

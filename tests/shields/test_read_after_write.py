import pytest
import torch

from support.shields import assert_mended, assert_right, on_buffers, slow


def test_a_swap_through_a_clone():
    def swap(a, b):
        spare = a.clone()
        a.copy_(b)
        b.copy_(spare)

    def program(compile_):
        a, b = torch.full((3,), 2.0), torch.ones(3)
        compile_(swap)(a, b)
        return a, b

    assert_mended(program, "old value of an input")


def test_a_copy_of_an_input_that_is_then_written():
    assert_mended(on_buffers("y[0:, :] = x[0:, :]; x.mul_(5)"), "old value of an input")


@pytest.mark.parametrize(
    "code",
    [
        "s = x.clone(); x.copy_(y); y.copy_(w); w.copy_(s)",
        "x[i[:3]] = y[:3]; w.copy_(x); x.mul_(2)",
        "shift_into(y, x); s = y.clone(); y.copy_(x); x.copy_(s)",
        "s = x.clone(); shift_into(x.clone(), x); y.copy_(s); return x @ w",
        *slow(
            "s = x.T.clone(); x.zero_(); y.copy_(s)",
            "r = x[0].clone(); x[0] = y[0]; y[0] = r",
            "s = x.clone(); x[i] = y; y[i] = s",
            "x[1:] = x[:-1].clone(); x[0] = y[0]",
            "torch._foreach_copy_([y], [x]); torch._foreach_mul_([x], 2.0)",
        ),
    ],
)
def test_other_copies_between_inputs(code):
    assert_right(on_buffers(code, training="return" in code))


def test_verify_lets_the_correction_pass():
    assert assert_right(on_buffers("s = x.clone(); x.copy_(y); y.copy_(s)"), verify=True)

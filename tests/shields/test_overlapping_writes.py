"""The shields for a write that Inductor makes in place, over what it still reads."""

import pytest
import torch

from cases import slow_link
from cases.inductor_faults import shift_into
from support.shields import NEEDS_EVERY_SHIELD, assert_mended, assert_right, on_buffers, slow


def test_a_custom_op_that_reads_a_clone_of_what_it_writes():
    def program(compile_):
        x = torch.arange(5.0)
        compile_(lambda x: shift_into(x.clone(), x))(x)
        assert compile_ is torch.compile or x.tolist() == [0, 0, 1, 2, 3]
        return x

    assert_mended(program, "a custom op reads a copy")


def test_a_custom_op_on_two_equal_values():
    code = "a = x * 2; b = x * 2; shift_into(a, b); return b * w"
    remarks = assert_right(on_buffers(code, training=True))
    assert remarks or not torch.__version__.startswith(NEEDS_EVERY_SHIELD)


def test_a_custom_op_whose_operands_are_one_tensor_in_eager_too():
    assert not assert_right(on_buffers("shift_into(x, x)"))


def test_a_value_that_is_read_before_a_custom_op_writes_its_source():
    code = "old = x[i]; shift_into(y, x); return old.sum(0) * w"
    assert_mended(on_buffers(code, training=True), "before a custom op writes it")


def test_an_indexed_write_from_a_copy_of_the_same_tensor():
    assert_mended(on_buffers("x[i[:15]] = x[:15].clone()"), "an indexed write reads a copy")


@pytest.mark.parametrize(
    "code",
    [
        "x.index_add_(0, i, x.clone())",
        "i[(i + 1) % 20] = torch.arange(20)",
        *slow(
            "x[:, i] = x.T.clone()",
            "x.view(-1)[i] = x[0].clone()",
            "x.index_copy_(0, i, x.clone())",
            "h = x @ y; h[i] = h.clone(); return h",
            "i[i.clone()] = torch.arange(20) * 2",
        ),
    ],
)
def test_other_indexed_writes(code):
    assert assert_right(on_buffers(code))


def test_a_queue_that_is_shifted_through_a_clone():
    assert_mended(on_buffers("x[1:] = x[:-1].clone()"), "a write to a slice reads a copy")


def test_a_slice_that_is_updated_from_itself_needs_no_copy():
    assert not assert_right(on_buffers("x[0] += 1; x[1, 2:] *= y[0, 2:]; x[:, 3:5] -= 2"))


def test_a_queue_that_is_rolled_after_an_indexed_write():
    assert_mended(on_buffers("x[i] = y; x.copy_(x.roll(1, 0))"), "before it is written again")


@pytest.mark.parametrize(
    "code",
    [
        "x[i] = y; x[1:] = x[:-1] * 2",
        *slow(
            "x[i] = y; x[1:] = x[:-1].clone()",
            "x[i] = y; x.div_(x[0].clone())",
            "shift_into(y, x); x.copy_(x.roll(1, 0))",
        ),
    ],
)
def test_other_second_writes(code):
    assert assert_right(on_buffers(code))


def test_a_second_write_from_the_same_place_is_left_alone():
    assert not assert_right(on_buffers("x[i] = y; x[2] += 1; x.mul_(2); return x @ y"))


def test_a_foreach_op_that_updates_its_tensors_from_each_other():
    code = "torch._foreach_add_([x, y], [y.clone(), x * 2])"
    assert_mended(on_buffers(code), "a foreach op reads copies")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "code",
    [
        "torch._foreach_add_([x], [x.T * 2])",
        "torch._foreach_mul_([x, y], [y.sin(), x.cos()])",
        *slow("torch._foreach_copy_([x, y], [y.clone(), x.clone()])"),
    ],
)
def test_other_foreach_ops(code):
    assert_right(on_buffers(code))


def test_a_result_of_a_foreach_op_that_is_written_to_its_other_operand():
    assert_mended(on_buffers("torch._foreach_mul_([x, y], 2.0); y.copy_(x)"), "to another operand")


def test_a_write_while_a_collective_sends_a_clone(monkeypatch):
    monkeypatch.setattr(slow_link.SlowLink, "strict", True)
    slow_link.register()

    def step(x, w, i):
        sent = slow_link.ops.all_gather_into_tensor(x.clone(), 2, "slow")
        x[i] = w.detach()[:3]
        product = x @ w
        return slow_link.ops.wait_tensor(sent) @ product

    def program(compile_):
        x, w = torch.randn(6, 6), torch.randn(6, 6, requires_grad=True)
        return compile_(step)(x, w, torch.tensor([4, 0, 2])), x

    assert_mended(program, "a collective sends a copy")


@pytest.mark.parametrize(
    "start",
    [
        lambda t: slow_link.ops.all_reduce(t, "sum", "slow"),
        lambda t: slow_link.ops.all_gather_into_tensor(t, 2, "slow"),
    ],
    ids=["all_reduce", "all_gather"],
)
def test_a_write_before_a_collective_and_another_before_its_wait(monkeypatch, start):
    monkeypatch.setattr(slow_link.SlowLink, "strict", True)
    slow_link.register()

    def step(x, y):
        x[1:].mul_(-0.5)
        sent = start(x.clone())
        x.copy_(y)
        product = x @ y
        return slow_link.ops.wait_tensor(sent) @ product

    def program(compile_):
        x, y = torch.randn(6, 6), torch.randn(6, 6)
        return compile_(step)(x, y), x

    assert_right(program)


def test_gradients_for_each_row_through_an_indexed_write_into_an_expanded_tensor():
    picks, c = torch.tensor([2, 0, 0]), torch.tensor([1.0, 2.0, 3.0])

    def f(row):
        return (torch.stack(row.unbind(-1), -1).index_select(-1, picks) * c).sum()

    def program(compile_):
        return compile_(torch.vmap(torch.func.grad(f)), dynamic=True)(torch.randn(5, 3))

    assert_mended(program, "an expanded tensor")


@pytest.mark.parametrize(
    "code",
    [
        "return (x @ y).view(-1).unfold(0, 20, 1)[:20].index_put((i[:3],), x[:3])",
        *slow(
            "return y[0].sin().expand(20, 20).index_add(0, i, x)",
            "return torch.diagonal_scatter((x @ y)[0].expand(20, 20), x[0])",
        ),
    ],
)
def test_other_tensors_that_overlap_themselves(code):
    assert assert_right(on_buffers(code))

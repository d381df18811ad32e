import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from fxgraft.measure import peak_memory
from support.shields import assert_mended, assert_right, on_buffers, shielded, slow

COPIED = "saved a copy of a buffer"


def test_a_counter_that_is_updated_after_it_is_read():
    code = "out = (w * x.clone()).sum(); x.add_(1); return out"
    assert_mended(on_buffers(code, training=True), COPIED)


def test_a_running_variance():
    def normalise(x, var):
        out = x / (var + 1e-5).sqrt()
        var.lerp_(x.detach().var(0), 0.5)
        return out

    def program(compile_):
        x, var = torch.randn(4, 3, requires_grad=True), torch.ones(3)
        compile_(normalise)(x, var).sum().backward()
        return x.grad, var

    assert_mended(program, COPIED)


def test_a_queue_that_is_cloned_and_then_filled_by_the_caller():
    def program(compile_):
        q, queue = torch.randn(8, 64, requires_grad=True), torch.randn(64, 1024)
        loss = compile_(lambda q, queue: (q @ queue.clone().detach()).logsumexp(-1))(q, queue)
        queue[:, :512] = 7
        loss.sum().backward()
        return q.grad

    assert_mended(program, COPIED)


@pytest.mark.parametrize(
    "code",
    [
        "x[i[:3]] = y[:3]; out = w @ x.clone(); x.mul_(2); return out",
        *slow(
            "out = w @ x.clone(); x[i[:2]] = y[:2]; return out",
            "out = (w * x.exp()).sum(); x.mul_(0.5); return out",
            "out = w * x[i[:1]]; x[i[:1]] = y[:1]; return out",
        ),
    ],
)
def test_other_buffers(code):
    assert_right(on_buffers(code, training=True))


def test_two_forwards_before_a_backward():
    def step(w, cache, row):
        cache[row] = 1.5 * row
        return (w @ cache.clone()).sin().sum()

    def program(compile_):
        w, cache, fn = (
            torch.randn(4, 256, requires_grad=True),
            torch.randn(256, 256),
            compile_(step),
        )
        sum(fn(w, cache, torch.tensor([row])) for row in (1, 2)).backward()
        return w.grad, cache

    assert_right(program)


def test_an_input_with_a_history_whose_update_is_left_to_the_runtime():
    def step(h, w):
        out = (w * h.t().clone()).sum()
        h.mul_(3)
        return out

    def program(compile_):
        x, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
        h = x * 2
        (compile_(step)(h, w) + h.sum()).backward()
        return x.grad, w.grad

    assert_right(program)


def test_a_buffer_beside_a_recomputed_draw():
    """The partitioner then loses the descriptions of the forward's outputs."""

    def step(w, count):
        out = checkpoint(lambda w: w.sin() * (torch.rand_like(w) >= 0), w, use_reentrant=False)
        out = out * count.clone()
        count.add_(1)
        return out.sum()

    def program(compile_):
        w, count = torch.randn(8, requires_grad=True), torch.ones(8)
        compile_(step)(w, count).backward()
        return w.grad, count

    assert assert_right(program, inductor={"fallback_random": True})


def test_a_buffer_that_the_backward_writes_too():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            count.add_(1)
            ctx.save_for_backward(count)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].mul_(5)
            return gradient * 2, None

    def program(compile_):
        x, count = torch.randn(4, requires_grad=True), torch.ones(4)
        compile_(lambda x, count: Counted.apply(x, count))(x, count).sum().backward()
        return x.grad, count

    assert_right(program)


def test_a_buffer_that_is_a_subclass():
    def step(w, count):
        out = w * count.clone()
        count.add_(1)
        return out

    def program(compile_):
        w = TwoTensor(torch.randn(4), torch.randn(4)).requires_grad_()
        count = TwoTensor(torch.ones(4), torch.full((4,), 2.0))
        compile_(step)(w, count).sum().backward()
        return w.grad.a, w.grad.b, count.a

    assert assert_right(program)


@pytest.mark.parametrize(
    "read", [lambda c, i: c[3].clone(), lambda c, i: c[i]], ids=["row", "index"]
)
def test_only_the_row_that_was_read_is_saved(read):
    class Memory(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.randn(4096, 64))

        def forward(self, w, at):
            out = (w * read(self.cache, at)).sum()
            self.cache[at] = w.detach()
            return out

    model, w, at = Memory(), torch.randn(64, requires_grad=True), torch.tensor([3])
    compiled, old = shielded()(model), model.cache[3].clone()
    compiled(w, at).backward()
    assert torch.equal(w.grad, old)
    assert peak_memory(lambda: compiled(w, at).backward()) < model.cache.nbytes / 100

"""Lazy logits as the input of another compiled function, whatever its backend."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support.lazy import OPTIONS, V, is_lazy, lazy_linear, loss_of, operands, same_as_plain

pytestmark = pytest.mark.usefixtures("no_codegen")
ours = partial(torch.compile, backend="fxgraft", options=OPTIONS)
COMPILERS = {
    "ours": partial(ours, fullgraph=True),
    "ours, without lazy": partial(torch.compile, backend="fxgraft", fullgraph=True),
    "ours, dynamic": partial(ours, fullgraph=True, dynamic=True),
    "another": partial(torch.compile, backend="aot_eager"),
    "another, whole": partial(torch.compile, backend="aot_eager", fullgraph=True),
}


def trained(loss):
    def use(z, y, x, w):
        (result := loss(z, y)).backward()
        return result

    return use


@pytest.mark.parametrize("name", COMPILERS)
def test_a_compiled_loss(name):
    use = trained(COMPILERS[name](loss_of))
    for _ in range(2):  # the second time, Dynamo only checks its guards
        computed = same_as_plain(use, compiled=True)
        assert len(computed) == (name == "another, whole")


def test_a_later_graph_that_writes_in_place_and_returns_them():
    @partial(ours, fullgraph=True)
    def cool(z):
        return z.div_(2)[:, 1:], z.shape[-1]

    def use(z, y, x, w):
        view, width = cool(z)
        assert is_lazy(view) == is_lazy(z)
        (loss := loss_of(view, y[:, 1:]) + loss_of(z, y)).backward()
        return loss, width

    assert same_as_plain(use, compiled=True) == []


def test_a_later_graph_with_heavy_work_gets_them_computed():
    mix = torch.randn(V, V) / V
    use = trained(ours(lambda z, y: loss_of(z @ mix, y), fullgraph=True))
    assert same_as_plain(use, compiled=True) == ["a graph with a matmul of its own"]


def test_a_later_graph_with_a_custom_function():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, z: z * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 3)

    use = trained(ours(lambda z, y: loss_of(Double.apply(z), y), fullgraph=True))
    assert len(same_as_plain(use, compiled=True)) == 1


def test_a_later_graph_takes_a_small_result_that_is_pending():
    finish = ours(lambda rows: rows.square().mean(), fullgraph=True)
    assert same_as_plain(trained(lambda z, y: finish(z.logsumexp(-1))), compiled=True) == []


def test_neither_steps_nor_lengths_nor_numbers_recompile():
    head = ours(F.linear)
    _, w, _ = operands()

    def step(length, temperature):
        x, y = torch.randn(3, length, 4, requires_grad=True), torch.randint(V, (3, length))
        losses = [loss_of(f(x, w)[:, :-1] / temperature, y[:, 1:]) for f in (head, F.linear)]
        gradients = [torch.autograd.grad(loss, (x, w)) for loss in losses]
        torch.testing.assert_close(*gradients)

    step(16, 1.5)
    step(20, 0.7)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (16, 9, 33, 21):
            step(length, length / 10)


def test_nothing_leaks_over_300_steps():
    head, counts = ours(F.linear), []
    x, w, y = operands()
    for steps in (20, 300):
        for _ in range(steps):
            loss_of(z := head(x, w), y).backward()
            z.argmax(-1).sum().item()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 30


def test_inductor_with_a_whole_graph_compiles_once():
    loss = torch.compile(loss_of, fullgraph=True)
    x, w, y = operands()
    loss(lazy_linear(x, w), y)
    with torch.compiler.set_stance("fail_on_recompile"):
        found = loss(lazy_linear(2 * x, w), y)
    expected = loss_of(F.linear(2 * x, w), y)
    torch.testing.assert_close(*(torch.autograd.grad(v, w) for v in (found, expected)))

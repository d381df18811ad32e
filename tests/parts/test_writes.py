"""A write to a value that the graph has made stays in the stretch, where that is sound."""

import pytest
import torch

import fxgraft
from support.budgets import budgeted, figures
from support.losses import assert_same
from support.parts import ROWS, WIDTH, Run, Unrolled, mlp, squares


def into_zeros(x):
    result = torch.zeros(len(x), 2, WIDTH // 2, dtype=torch.complex64)
    result[:, 0, :8], result[:, -1, ::2] = torch.fft.rfft(x)[:, :8], x[:, : WIDTH // 4]
    return result.real.flatten(1) + result.imag.flatten(1)


def over_itself(x):
    x = x * 2
    x[:, :8] = 3 * x[:, 8:16]
    x[:, 3] = 0.5
    x[:, 20:24] += -x[:, :1]
    x[:, 30:34].mul_(3)
    x[:, 40:44] = x[:, 50:51].double()
    return x


def seen_by_an_older_view(x):
    x = x * 2
    view = x[:, :1]
    x[:, :8] = 3 * x[:, 8:16]
    return x + view


def seen_by_the_written_view(x):
    x = x * 2
    view = x[:, :1].mul_(3)
    x[:, :8] = 3 * x[:, 8:16]
    return x + view


def without_gradients(x):
    x = x * 2
    with torch.no_grad():
        x[:, :8] = 1
    return x


def along_the_rows(x):
    x = x * 2
    x[:8] = 3 * x[8:16]
    return x


def loss_with(write):
    return lambda model, x: squares(model[2:], write(model[:2](x)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", [into_zeros, over_itself])
def test_an_assignment_to_a_slice_runs_in_parts(write, dynamic):
    run = Unrolled(mlp(), loss_with(write), dynamic)
    run.check(torch.randn(ROWS, 3))
    assert "aten.slice_scatter.default" in run.ops


@pytest.mark.parametrize(
    "write", [seen_by_an_older_view, seen_by_the_written_view, without_gradients, along_the_rows]
)
def test_any_other_write_keeps_its_meaning(write):
    run = Unrolled(torch.nn.Sequential(*mlp()[:-1], *mlp()[2:]), loss_with(write))
    run.check(torch.randn(ROWS, 3))
    assert run.ops


def test_a_part_sees_a_buffer_as_it_was_before_its_update(either_way):
    def loss(model, x):
        step, scale = model.steps + 1, model.scale.float()
        model.steps.add_(1), model.scale.mul_(2)
        result = squares(model[1:], model[0](x * step * scale) + model.shift)
        model.shift.add_(1)
        return result

    model = mlp()
    model.register_buffer("steps", torch.tensor(1))
    model.register_buffer("scale", torch.ones(3, dtype=torch.float64))
    model.register_buffer("shift", torch.zeros(WIDTH))
    run = Run(model, "6MiB", loss)
    run.check(torch.randn(ROWS, 3))
    assert run.parts


def test_the_caller_may_write_what_eagers_backward_does_not_read(either_way):
    model, x, shift = mlp(), torch.randn(ROWS, 3), torch.randn(WIDTH)

    def loss(shift):
        return squares(model[1:], model[0](x) + shift)

    def gradients(loss):
        result = loss(own := shift.clone())
        own.add_(1)
        return torch.autograd.grad(result, [*model.parameters()])

    with fxgraft.record() as report:
        assert_same(gradients(budgeted(loss, "6MiB")), gradients(loss), 1e-4)
    assert figures(report.remarks, "parts")

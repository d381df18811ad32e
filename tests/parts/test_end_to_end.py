"""Independent rows run a part at a time where nothing else meets the budget."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxgraft
from fxgraft.measure import MIB
from support.budgets import budgeted, figures
from support.parts import ROWS, WIDTH, Run, mlp


@pytest.mark.gpu
def test_rows_that_do_not_divide_evenly_fit_with_the_inputs_gradient():
    run = Run(mlp(), "30%")
    peak = run.check(torch.randn(ROWS, 3, requires_grad=True))
    [said], [budget] = figures(run.remarks, "peak_bytes"), figures(run.remarks, "budget_bytes")
    assert run.parts and peak <= said <= min(budget, 1.1 * peak)


def test_images_in_inference_with_a_write_in_place(either_way):
    conv = lambda i, o: nn.Conv2d(i, o, 3, padding=1)  # noqa: E731
    layers = conv(3, 32), nn.GroupNorm(4, 32), nn.ReLU(inplace=True), conv(32, 32), nn.MaxPool2d(4)
    run = Run(nn.Sequential(*layers).requires_grad_(False), "50%", lambda model, x: model(x))
    assert run.check(torch.randn(8, 3, 64, 64)) <= figures(run.remarks, "budget_bytes")[-1]
    assert run.parts


def test_edges_are_joined_by_scatters_and_labels_keep_their_weights():
    def loss(model, x, targets, labels, weight):
        messages = model[:-1](x)
        vertices = torch.ones(50, WIDTH).scatter_add(
            0, targets[:, None].expand(-1, WIDTH), messages
        )
        others = torch.zeros(50, WIDTH).index_put_((targets,), messages.sin(), accumulate=True)
        classes = F.cross_entropy(messages, labels, weight, ignore_index=3)
        return classes + model[-1](vertices + others).square().mean() / ROWS

    run, labels = Run(mlp(), "40%", loss), torch.randint(WIDTH, (ROWS,))
    inputs = torch.randn(ROWS, 3), torch.randint(50, (ROWS,)), labels, torch.rand(WIDTH)
    assert run.check(*inputs) <= figures(run.remarks, "budget_bytes")[-1] and run.parts


def test_other_sizes_take_the_same_parts_with_no_new_graph(either_way):
    run, counts = Run(mlp(nn.LayerNorm(WIDTH)), 5 * MIB, dynamic=True), torch._dynamo.utils.counters
    assert run.check(torch.randn(7003, 3)) <= 5 * MIB
    before = counts["stats"]["unique_graphs"], len(run.parts)
    assert run.check(torch.randn(6007, 3)) <= 5 * MIB
    assert run.parts and (counts["stats"]["unique_graphs"], len(run.parts)) == before


def test_batch_norm_ends_a_stretch_is_updated_once_and_is_named():
    run = Run(mlp(nn.Tanh(), nn.BatchNorm1d(WIDTH)), "5%")
    run.check(torch.randn(ROWS, 3), tolerance=1e-3)
    assert "batch_norm" in figures(run.remarks, "joins")[0]


def test_dropout_gives_eagers_values_with_fallback_random():
    run = Run(
        mlp(nn.Dropout(0.25), *mlp()[1:-1], *mlp()[1:-1]), "min", inductor={"fallback_random": True}
    )
    run.check(torch.randn(ROWS, 3))
    assert run.parts


def test_the_backward_sees_each_parts_own_draw(either_way):
    """The result is linear in ``scale``, so it is its own gradient."""
    model, x, scale = mlp(), torch.ones(ROWS, 3), torch.ones((), requires_grad=True)

    def rows(x, scale):
        return F.dropout(model[:-1](x) * scale, 0.5).sum(1)

    with fxgraft.record() as report:
        (result := budgeted(rows, "min")(x, scale)).sum().backward()
    assert figures(report.remarks, "parts") and len(result.unique()) > ROWS / 2
    torch.testing.assert_close(scale.grad, result.sum().detach(), rtol=1e-3, atol=1e-2)


def test_no_grad_detach_and_autocast_keep_their_meaning(either_way):
    def loss(model, x):
        with torch.no_grad():
            scale = model[0](x).abs().mean(1, keepdim=True)
        with torch.autocast("cpu", torch.bfloat16):
            hidden = model[:2](x)
        hidden = model[2:-1](hidden.float())
        return model[-1](hidden * scale + hidden.detach()).square().mean()

    run = Run(mlp(), "min", loss)
    run.check(torch.randn(ROWS, 3), tolerance=2e-2)
    assert run.parts


def test_16_bit_gradients_are_added_up_in_fp32():
    """All rows are equal, so a 16-bit sum over the parts would round the same way each time."""

    def loss(x, scale):
        return ((x * scale).cumsum(1).sin() * scale).cumsum(1).float().square().mean()

    def error(fn):
        (gradient,) = torch.autograd.grad(fn(x, scale), scale)
        return (gradient - exact).norm() / exact.norm()

    x = torch.full((1 << 15, 1), 0.01, dtype=torch.bfloat16)
    scale = torch.rand(256, dtype=torch.bfloat16, requires_grad=True)
    wide = scale.detach().double().requires_grad_()
    (exact,) = torch.autograd.grad(loss(x[:1].double(), wide), wide)
    with fxgraft.record() as report:
        ours = error(budgeted(loss, "min"))
    assert max(figures(report.remarks, "parts")) > 16 and ours < 1.5 * error(loss)


def test_a_batch_of_one_is_split_along_its_queries_and_never_holds_its_mask():
    def loss(model, x, lengths):
        places = torch.arange(x.shape[2])
        mask = (places <= places[:, None]) & (places < lengths[:, None, None, None])
        return F.scaled_dot_product_attention(model(x), x, x, mask).square().mean()

    run, length = Run(nn.Linear(8, 8), "min", loss), 2048
    assert run.check(torch.randn(1, 1, length, 8), torch.tensor([2000])) < 1.5 * length**2


def test_a_warm_start_has_the_same_parts(graph_caches, either_way):
    def remarks():
        torch.compiler.reset()
        run = Run(model, budget)
        run.check(x)
        return [(r.data, r.cached) for r in run.remarks if "peak_bytes" in r.data], run.parts

    model, x, budget = mlp(), torch.randn(ROWS, 3), 4 * MIB + torch.seed() % 4096
    ([(cold, _)], parts), ([(warm, _)], again) = remarks(), remarks()
    assert parts and (cold, parts) == (warm, again)

"""Where parts cannot be pieces of their own, they are written out in their graph or layer."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import fxgraft
from fxgraft.measure import MIB, peak_memory
from support.budgets import budgeted, figures
from support.losses import assert_same
from support.parts import ROWS, Run, mlp, squares

TOKENS, WIDTH, INNER = 2048, 16, 1024
WIDE = 4 * TOKENS * INNER


class Layer(nn.Module):
    """Its sum along the tokens joins them."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(x.cumsum(0) / TOKENS + x)), 0.0))


def test_each_layer_of_a_deep_model_holds_only_its_input():
    run = Run(nn.Sequential(*(Layer() for _ in range(6))), WIDE)
    assert run.check(torch.randn(TOKENS, WIDTH)) <= WIDE and run.parts
    layers = [remark.data["pieces"] for remark in run.remarks if remark.data.get("pieces")]
    assert len(layers) == 2 and layers[0] == layers[1]  # the plan in parts has the same pieces


def test_a_whole_step_with_its_update_fits():
    def step(model, x):
        loss = squares(model, x)
        gradients = torch.autograd.grad(loss, [*model.parameters()])
        with torch.no_grad():
            torch._foreach_add_([*model.parameters()], gradients, alpha=-0.5)
        return loss.detach()

    model, x = mlp(), torch.randn(ROWS, 3)
    twin, compiled = copy.deepcopy(model), budgeted(step, 6 * MIB)
    with torch._dynamo.config.patch(trace_autograd_ops=True), fxgraft.record() as report:
        for _ in range(2):
            assert_same(compiled(model, x), step(twin, x), 1e-4)
        assert_same([*model.parameters()], [*twin.parameters()], 1e-4)
        assert peak_memory(lambda: compiled(model, x)) <= 6 * MIB
    assert figures(report.remarks, "parts")


def test_rows_whose_number_depends_on_data_may_be_none_or_few():
    def loss(model, x):
        return model(x[x[:, 0] > 0]).square().sum()

    run, x = Run(nn.Sequential(*Layer().children()), "min", loss), torch.rand(TOKENS, WIDTH)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert run.check(x) <= WIDE and run.parts
        for count in (0, 1, 7):
            run.check(x * torch.where(torch.arange(TOKENS) < count, 1, -1)[:, None])

"""A frozen model with low-rank adapters, under autocast, at the smallest budget."""

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.trained_models import llama
from support.losses import assert_same


class Adapted(torch.nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


def check(loss, parameters, **options):
    def step(loss):
        with torch.autocast("cpu", torch.bfloat16):
            result = loss()
        return result, torch.autograd.grad(result, parameters)

    options |= {"budget.peak": "min", "on_error": "raise"}
    with fxgraft.record() as report:
        actual = step(torch.compile(loss, backend="fxgraft", options=options))
    assert_same(actual, step(loss), 3e-2)
    return report


def test_a_layer_runs_in_parts_and_the_loss_is_chunked():
    width, rows, vocabulary = 16, 2048, 2048
    sizes = [(width, width), (width, 512), (width, 512), (512, width), (width, vocabulary)]
    layers = torch.nn.ModuleList(torch.nn.Linear(*size, bias=False) for size in sizes)
    first, gate, up, down, head = layers.requires_grad_(False)
    first, x, labels = Adapted(first), torch.randn(rows, width), torch.randint(vocabulary, (rows,))

    def loss():
        hidden = first(x)
        hidden = hidden + down(F.silu(gate(hidden)) * up(hidden))
        return F.cross_entropy(head(hidden).float(), labels)

    report = check(loss, [first.down.weight, first.up.weight])
    assert "parts" in str(report) and "chunked" in str(report)


@pytest.mark.thorough
def test_a_llama_with_lazy_logits():
    model, batch = llama(layers=2, tokens=256, width=128, vocab=4096)
    for layer in model.requires_grad_(False).model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    report = check(lambda: model(**batch).loss, trained, enable=["lazy"])
    assert "offers to tile" in str(report)

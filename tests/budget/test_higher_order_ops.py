"""Ops that hold graphs of their own run under a budget, with eager's values."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import foreach_map, scan, while_loop
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxgraft
from support.losses import assert_same

ROWS, WIDTH = 128, 16


def mlp(x, weight):
    return F.gelu(x @ weight) @ weight


def branch(x, weight):
    return torch.cond(x.sum() > 0, mlp, lambda x, w: (x @ w).sin() @ w, (x @ weight, weight))


def loop(x, weight):
    def turn(count, hidden):
        return count + 1, mlp(hidden, weight).tanh()

    return while_loop(lambda count, _: count < 3, turn, (torch.tensor(0), x @ weight))[1]


def scanned(x, weight):
    def turn(state, rows):
        return mlp(state * rows, weight).tanh(), state.sin()

    return scan(turn, torch.ones(ROWS, WIDTH), x @ weight)[1]


def mapped(x, weight):
    return map_rows(lambda rows: mlp(rows, weight), x @ weight)


region = torch.compiler.nested_compile_region(lambda x, weight: mlp(x, weight).sin())


def regions(x, weight):
    return region(region(x @ weight, weight), weight)


def each(x, weight):
    first, second = foreach_map(lambda a, b: (a * b).sin(), [x @ weight, x], [x, mlp(x, weight)])
    return first + second


def budgeted(fn, peak="min"):
    options = {"budget.peak": peak, "on_error": "raise"}
    return torch.compile(fn, backend="fxgraft", fullgraph=True, options=options)


def inputs():
    return torch.randn(2, ROWS, WIDTH), torch.randn(WIDTH, WIDTH) / 4


@pytest.mark.thorough
@pytest.mark.parametrize("fn", [branch, loop, mapped, regions])
def test_training_gives_eagers_gradients(fn):
    leaves = [tensor.requires_grad_() for tensor in inputs()]

    def step(fn):
        result = fn(*leaves)
        return result, torch.autograd.grad(result.sin().sum(), leaves)

    assert_same(step(budgeted(fn)), step(fn), 1e-4)


@pytest.mark.parametrize("fn", [branch, each, pytest.param(scanned, marks=pytest.mark.thorough)])
def test_inference_gives_eagers_values(fn):
    given = inputs()
    assert_same(budgeted(fn)(*given), fn(*given))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_planned_as_one_graph():
    (x, weight), slopes = inputs(), torch.rand(2)
    mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 2, ROWS, ROWS, device="cpu")

    def biased(score, batch, head, query, key):
        return 5 * (score / 5).tanh() + slopes[head] * (key - query)

    def attend(x):
        hidden = mlp(x, weight)[None]
        return flex_attention(2 * hidden, hidden.sin(), hidden.cos(), biased, mask) @ weight

    with fxgraft.record() as report:
        assert_same(budgeted(attend, "90%")(x), attend(x), 1e-4)
    assert sum("peak_bytes" in remark.data for remark in report.remarks) == 1

"""Calls that ATen ops cannot stand for keep their meaning in parts, or end a stretch."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint as checkpoints

from fxgraft.measure import MIB
from support.parts import ROWS, WIDTH, Run, Unrolled, mlp, squares

BUDGET = 6 * MIB


def function(forward, backward):
    """Both get the saved input first."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x, scale)
            return forward(x, scale)

        @staticmethod
        def backward(ctx, gradient):
            return backward(*ctx.saved_tensors, gradient)

    return Custom


def longer():
    """It has a stretch worth its parts even after its first layer."""
    return nn.Sequential(*mlp()[:-1], *mlp()[2:])


def around(middle):
    """A loss with this call between two layers."""
    return lambda model, x: squares(model[2:], middle(model[:2](x), model[0].bias))


def test_a_custom_function_runs_in_the_parts_with_its_own_backward():
    custom = function(lambda x, s: x * s, lambda x, s, g: (-3 * g * s, (g * x.sin()).sum(0)))
    run = Run(mlp(), BUDGET, around(custom.apply))
    assert run.check(torch.randn(ROWS, 3)) <= BUDGET and run.parts


JOINING = {
    "in the backward alone": (lambda x, s: x * s, lambda x, s, g: (g - g.mean(0), None)),
    "by a constant gradient": (lambda x, s: x * s, lambda x, s, g: (g, torch.ones_like(s))),
    "by a gradient that is no sum": (lambda x, s: x * s, lambda x, s, g: (g, g.sum(0).sin())),
    "by a fixed shape": (lambda x, s: (x * s).view(ROWS, WIDTH), lambda x, s, g: (g, None)),
}


@pytest.mark.parametrize("how", JOINING)
def test_a_custom_function_that_joins_the_rows_runs_once(how):
    run = Unrolled(longer(), around(function(*JOINING[how]).apply))
    run.check(torch.randn(ROWS, 3))
    assert run.ops and "autograd_function_apply" not in run.ops


def test_a_custom_function_serves_any_number_of_rows():
    custom = function(lambda x, s: x * s, lambda x, s, g: (-3 * g * s, (g * x.sin()).sum(0)))
    run = Unrolled(mlp(), around(custom.apply), dynamic=True)
    for rows in (ROWS, ROWS + 2):
        run.check(torch.randn(rows, 3))
    assert "autograd_function_apply" in run.ops


@torch.compiler.allow_in_graph
def reversed_gradient(x, scale):
    with torch.no_grad():
        twice = 2 * x
    return twice - x


@torch.compiler.allow_in_graph
def by_the_count(x, scale):
    return x * (1000 / len(x))


def hooked(x, scale):
    x = x * scale
    result = x.sin()
    x.register_hook(lambda gradient: -2 * gradient)
    return result + x


def branch(x, scale):
    return torch.cond(scale.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.parametrize("middle", [reversed_gradient, by_the_count, hooked, branch])
def test_other_calls_keep_their_gradients(middle):
    def loss(model, x):
        scale = model[0].weight[0]
        return squares(model, middle(x * scale, scale))

    run = Unrolled(mlp(), loss)
    run.check(torch.randn(ROWS, 3))
    assert run.ops and any(middle.__name__ in op for op in run.ops) == (middle is reversed_gradient)


def test_a_constant_does_not_end_a_stretch():
    scales = [float(index % 3) for index in range(WIDTH)]
    run = Unrolled(mlp(), around(lambda x, _: x * torch.tensor(scales)))
    run.check(torch.randn(ROWS, 3))
    assert run.ops.count("aten.tanh.default") == 3 * 4  # each of the three, in four parts


def test_a_checkpoint_is_no_obstacle():
    def loss(model, x):
        return checkpoints.checkpoint(model, x, use_reentrant=False).square().mean()

    run = Run(mlp(), BUDGET, loss)
    assert run.check(torch.randn(ROWS, 3)) <= BUDGET and run.parts


def test_a_checkpoint_with_a_policy_stays_as_it_is():
    def loss(model, x):
        x = checkpoints.checkpoint(
            lambda x: x @ model[0].weight[:3], x, use_reentrant=False, context_fn=contexts
        )
        return squares(model, x)

    saved = [torch.ops.aten.mm.default]
    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, saved)
    run = Unrolled(mlp(), loss)
    run.check(torch.randn(ROWS, 3))
    assert run.ops and run.ops.count("aten.mm.default") == 0


class Quantised(torch.Tensor):
    """An int8 matrix. One that ``scales_inputs`` does so by the largest entry of all rows."""

    def __new__(cls, codes, scales_inputs):
        return cls._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=torch.float32)

    def __init__(self, codes, scales_inputs):
        self.codes, self.scales_inputs = codes, scales_inputs

    def __repr__(self):
        return "Quantised"

    def __tensor_flatten__(self):
        return ["codes"], self.scales_inputs

    @staticmethod
    def __tensor_unflatten__(inner, scales_inputs, *_):
        return Quantised(inner["codes"], scales_inputs)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is not torch.ops.aten.mm.default:
            return Quantised(op(args[0].codes, *args[1:], **kwargs or {}), args[0].scales_inputs)
        x, weight = args
        return (x / x.abs().amax() if weight.scales_inputs else x) @ (weight.codes / 500)


@pytest.mark.parametrize("scales_inputs", [False, True])
def test_a_subclass_is_looked_into(scales_inputs):
    weight = Quantised(torch.randint(-99, 99, (WIDTH, WIDTH), dtype=torch.int8), scales_inputs)
    run = Unrolled(longer(), around(lambda x, _: F.linear(x, weight)))
    run.check(torch.randn(ROWS, 3))
    assert run.ops and any("linear" in op for op in run.ops) != scales_inputs
    assert any("linear works across" in why for why in run.obstacles) == scales_inputs

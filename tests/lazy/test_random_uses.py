"""Seeded sequences of ops, reads, hooks, checkpoints and backwards, on lazy and on plain logits.

They give the same values, the same Nones and the same errors. FXGRAFT_LAZY_SEEDS=0:5000 widens
the run.
"""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxgraft
from support.lazy import computed_for, lazy_linear, operands, plain

SEEDS = range(*map(int, os.environ.get("FXGRAFT_LAZY_SEEDS", "0:200").split(":")))


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t / 2)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t.view_as(t))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def under(scope, function, *args):
    with scope():
        return function(*args)


def overwritten(t):
    other = torch.ones(t.shape[-1:], dtype=t.dtype)
    result = t + other
    other.add_(5)
    return result


def assigned(t):
    holder = torch.zeros((), dtype=t.dtype)
    holder.data = t.detach()
    return holder + 0


def hook(t, function):
    t.grad_fn  # noqa: B018  torch crashes if the hook itself makes it renew a view's history
    t.register_hook(function)


def labels(t):
    return torch.randint(t.shape[-1], t.shape[:-1])


def cross_entropy(t, smoothing=0.0):
    rows = t.reshape(-1, t.shape[-1])
    return F.cross_entropy(rows, labels(rows), label_smoothing=smoothing, ignore_index=3)


# Each takes two of the values so far, and the run.
OPS = [
    lambda a, b, r: a[r.randrange(2)],
    lambda a, b, r: a[..., r.randrange(3) :: r.choice([1, 2])],
    lambda a, b, r: a[:, 1:],
    lambda a, b, r: a.transpose(0, -1),
    lambda a, b, r: a.reshape(-1, a.shape[-1]),
    lambda a, b, r: a.contiguous(),
    lambda a, b, r: a.chunk(2, r.choice([0, -1]))[-1],
    lambda a, b, r: a.unbind()[0],
    lambda a, b, r: a[torch.rand(a.shape[: r.choice([1, -1])]) < 0.7],
    lambda a, b, r: a[torch.rand(a.shape[:-1]) < 0.5],
    lambda a, b, r: a[:, torch.randint(a.shape[1], (5,))],
    lambda a, b, r: a.index_select(0, torch.randint(len(a), (4,))),
    lambda a, b, r: a.detach(),
    lambda a, b, r: a.data,
    lambda a, b, r: a.detach().requires_grad_(),
    lambda a, b, r: torch.zeros_like(a, requires_grad=True),
    lambda a, b, r: a.tanh() * r.random(),
    lambda a, b, r: a + b,
    lambda a, b, r: a * b.tanh(),
    lambda a, b, r: a - b.mean(),
    lambda a, b, r: a / r.temperature,
    lambda a, b, r: a + r.bias,
    lambda a, b, r: r.bias.exp().mean() * a,
    lambda a, b, r: torch.where(a > 0.1, a, b),
    lambda a, b, r: a.log_softmax(-1),
    lambda a, b, r: a.logsumexp(-1),
    lambda a, b, r: a.mean(r.choice([0, -1])),
    lambda a, b, r: a.max(-1).values,
    lambda a, b, r: a.gather(-1, labels(a)[..., None]),
    lambda a, b, r: cross_entropy(a, r.choice([0.0, 0.1])),
    lambda a, b, r: r.unused.append(
        (a - a).log().mean()
    ),  # its gradient would be NaN, were it used
    lambda a, b, r: torch.stack([a, a]).mean(0),
    lambda a, b, r: under(torch.no_grad, torch.cos, a),
    lambda a, b, r: under(torch.no_grad, lambda: a[1:]),
    lambda a, b, r: under(torch.inference_mode, lambda: a.flatten().mean()),
    lambda a, b, r: overwritten(a),
    lambda a, b, r: Reversed.apply(a),
    lambda a, b, r: r.head(),
]
WRITES = [
    lambda a, b, r: a.div_(1 + r.random()),
    lambda a, b, r: a.mul_(r.temperature),
    lambda a, b, r: a.view(-1, a.shape[-1]).tanh_(),
    lambda a, b, r: a.copy_(b.cos()),
    lambda a, b, r: a.add_(b.detach().mean()),
    lambda a, b, r: a.masked_fill_(a > 2, 0.5),
    lambda a, b, r: a.__setitem__(0, r.random()),
    lambda a, b, r: a.data.mul_(0.5),
    lambda a, b, r: under(torch.no_grad, a.add_, 1),
]
READS = [
    lambda a, b, r: a.mean().item(),
    lambda a, b, r: torch.tensor([a.detach().mean(), b.detach().mean()]),
    lambda a, b, r: assigned(a.mean()),
    lambda a, b, r: (a.requires_grad, a.is_leaf, a._version, a._is_view(), a.grad_fn is None),
]
HOOKS = [
    lambda a, b, r: hook(a, lambda g: None if g is None else 3 * g),
    lambda a, b, r: hook(a, r.watcher()),
    lambda a, b, r: a.grad_fn.register_prehook(r.watcher()) and None,
    lambda a, b, r: a.grad_fn.register_hook(lambda gradients, _: halved(gradients)) and None,
    lambda a, b, r: a.retain_grad(),
]
CHECKPOINTS = [
    lambda a, b, r: checkpoint(cross_entropy, a, use_reentrant=False),
    lambda a, b, r: checkpoint(lambda a, b: a.sin() * b.cos().mean(), a, b, use_reentrant=False),
    lambda a, b, r: checkpoint(
        lambda: r.head().logsumexp(-1) * r.x.sin().mean(), use_reentrant=False
    ),
]
BACKWARDS = [
    lambda a, b, r: r.differentiate(lambda: a.mean().backward(retain_graph=r.random() < 0.8)),
    lambda a, b, r: r.differentiate(lambda: (a.mean() + b.mean()).backward(retain_graph=True)),
    lambda a, b, r: r.gradient(a.mean(), b, allow_unused=r.random() < 0.8),
    lambda a, b, r: r.gradient(a.sum(), r.choice(r.leaves), allow_unused=True),
]
COMPUTING = [
    lambda a, b, r: F.dropout(a),
    lambda a, b, r: Halved.apply(a),
    lambda a, b, r: under(torch._C.DisableTorchFunctionSubclass, torch.sin, a),
    lambda a, b, r: torch.from_numpy(a.detach().numpy().copy()),
    lambda a, b, r: assigned(a),
    lambda a, b, r: checkpoint(cross_entropy, a, use_reentrant=True),
    lambda a, b, r: r.gradient(a.sin().mean(), r.choice([b, r.x]), create_graph=True),
    lambda a, b, r: r.differentiate(lambda: a.backward(torch.rand_like(a), retain_graph=True)),
]
KINDS = [OPS, WRITES, READS, HOOKS, CHECKPOINTS, BACKWARDS, COMPUTING]
WEIGHTS = [20, 3, 3, 5, 2, 5, 1.5]


def halved(gradients):
    return tuple(None if gradient is None else gradient / 2 for gradient in gradients)


def gradient_of(tensor):
    try:
        return tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    except RuntimeError:  # a view whose history autograd has given up
        return "raised"


class Run(random.Random):
    """One sequence. Its numbers are doubles, so that rounding hides no small fault."""

    def play(self, linear, most_steps):
        self.x, self.w = (t.detach().double().requires_grad_() for t in operands()[:2])
        self.temperature = torch.tensor(1.5, dtype=torch.double, requires_grad=True)
        self.bias = torch.linspace(-1, 1, len(self.w), dtype=torch.double, requires_grad=True)
        self.leaves = [self.x, self.w, self.temperature, self.bias]
        self.head = lambda: linear(self.x.tanh(), self.w)
        self.watched, self.unused, self.values, outcomes = [], [], [self.head()], []
        for _ in range(self.randint(3, most_steps)):
            outcomes.append(self.attempt(self.choice(self.choices(KINDS, WEIGHTS)[0])))
            if len(self.values) > 1 and self.random() < 0.2:
                del self.values[self.randrange(len(self.values))]
        outcomes.append(self.attempt(lambda *_: self.differentiate(self.finish)))
        gradients = [gradient_of(tensor) for tensor in (*self.leaves, *self.values)]
        return outcomes, plain((gradients, self.watched, self.values))

    def attempt(self, step):
        a, b = self.choice(self.values[-3:]), self.choice(self.values)
        try:
            result = step(a, b, self)
        except (RuntimeError, IndexError, AttributeError, ValueError, TypeError) as error:
            return type(error).__name__, str(error)[:40]
        if not torch.is_tensor(result):
            return result
        if result.numel() and not any(result is value for value in self.values):
            self.values.append(result)
        return tuple(result.shape), result.requires_grad

    def finish(self):
        sum(t.mean() * self.random() for t in self.values if self.random() < 0.7).backward()

    def watcher(self):
        self.watched.append(seen := [])
        return seen.append

    def gradient(self, output, wanted, **how):
        run = lambda: torch.autograd.grad(output, wanted, retain_graph=True, **how)[0]  # noqa: E731
        # A formula may or may not return a view of its gradient, and does otherwise for a subclass.
        found = self.differentiate(run)
        return None if found is None else found.clone(memory_format=torch.contiguous_format)

    def differentiate(self, backward):
        try:
            return backward()
        except RuntimeError:
            # Which tensors got their gradients before the error is not defined.
            for tensor in (*self.leaves, *self.values):
                tensor.grad = None
            for seen in self.watched:
                seen.clear()
            raise


def assert_same(found, expected):
    """Of two nests of numbers, strings, Nones and tensors."""
    if isinstance(expected, (tuple, list)):
        assert isinstance(found, (tuple, list)) and len(found) == len(expected), (found, expected)
        for pair in zip(found, expected):
            assert_same(*pair)
    elif isinstance(expected, (torch.Tensor, float)):
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9, equal_nan=True)
    else:
        assert found is expected or (type(found) is type(expected) and found == expected)


def check(seeds, stance, most_steps=16):
    """Returns the share of the sequences that never computed their logits before the last reads."""
    wrong, stayed_lazy = {}, 0
    for seed in seeds:
        torch.manual_seed(seed)
        expected = Run(seed).play(F.linear, most_steps)
        torch.manual_seed(seed)
        with fxgraft.record() as report, stance():
            found = Run(seed).play(lazy_linear, most_steps)
        stayed_lazy += set(computed_for(report)) <= {"tolist"}
        try:
            assert_same(found, expected)
        except AssertionError as error:
            wrong[seed] = str(error)[:200]
    assert not wrong
    return stayed_lazy / len(seeds)


@pytest.mark.parametrize("part", range(4))
def test_random_uses_give_what_a_plain_tensor_gives(part):
    assert check(SEEDS[part::4], lambda: torch.compiler.set_stance("force_eager")) > 0.3


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("share", [40, pytest.param(2, marks=pytest.mark.thorough)])
def test_and_do_so_when_the_record_is_compiled(share):
    check(SEEDS[: len(SEEDS) // share], contextlib.nullcontext, most_steps=10)

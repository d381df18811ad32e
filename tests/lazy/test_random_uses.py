"""Seeded sequences of ops on lazy logits, against plain ones.

FXGRAFT_LAZY_SEEDS=0:5000 widens the run.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from support.lazy import operands, same_as_plain

SEEDS = range(*map(int, os.environ.get("FXGRAFT_LAZY_SEEDS", "0:300").split(":")))


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t / 2)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def without_grad(t):
    with torch.no_grad():
        return t.cos()


def from_cpp(t):
    with torch._C.DisableTorchFunctionSubclass():
        return t * 2


def overwritten(t):
    other = torch.ones(t.shape[-1:], dtype=t.dtype)
    result = t + other
    other.add_(5)
    return result


# Each takes two of the values so far, and a seeded generator. One that raises must do so on both.
WAITING = [
    lambda a, b, r: a[r.randrange(2)],
    lambda a, b, r: a[..., r.randrange(3) :: r.choice([1, 2])],
    lambda a, b, r: a[:, 1:],
    lambda a, b, r: a.transpose(0, -1),
    lambda a, b, r: a.reshape(-1, a.shape[-1]),
    lambda a, b, r: a.contiguous(),
    lambda a, b, r: a.chunk(2, r.choice([0, -1]))[-1],
    lambda a, b, r: a[torch.rand(a.shape[:1]) < 0.7],
    lambda a, b, r: a.detach(),
    lambda a, b, r: a.double(),
    lambda a, b, r: a.tanh() * r.random(),
    lambda a, b, r: a + b,
    lambda a, b, r: a - b.mean(),
    lambda a, b, r: torch.where(a > 0.1, a, b),
    lambda a, b, r: a.log_softmax(-1),
    lambda a, b, r: a.mean(r.choice([0, -1])),
    lambda a, b, r: a.max(-1).values,
    lambda a, b, r: torch.stack([a, a]).mean(0),
    lambda a, b, r: a.div_(1 + r.random()),
    lambda a, b, r: a.add_(b.detach().mean()),
    lambda a, b, r: a.masked_fill_(a > 2, 0.5),
    lambda a, b, r: a.__setitem__(0, r.random()),
    lambda a, b, r: without_grad(a),
    lambda a, b, r: overwritten(a),
    lambda a, b, r: a.mean().item(),
]
COMPUTING = [
    lambda a, b, r: F.dropout(a),
    lambda a, b, r: Halved.apply(a),
    lambda a, b, r: from_cpp(a),
    lambda a, b, r: a.register_hook(lambda gradient: None) and None,
    lambda a, b, r: torch.from_numpy(a.detach().numpy().copy()),
]


def program(seed):
    def use(z, y, x, w):
        r, values, seen = random.Random(seed), [z], []
        for _ in range(r.randint(3, 14)):
            step = r.choice(WAITING if r.random() < 0.95 else COMPUTING)
            a, b = r.choice(values[-3:]), r.choice(values)
            try:
                result = step(a, b, r)
            except (RuntimeError, IndexError):
                result = "raised"
            if torch.is_tensor(result) and result.numel():
                values.append(result)
            seen.append(result == "raised" if isinstance(result, str) else None)
            if len(values) > 1 and r.random() < 0.3:
                del values[r.randrange(len(values))]
        loss = sum(value.sum() * r.random() / value.numel() for value in values)
        return seen, loss, values, loss.requires_grad and gradients(loss, x, w, seed)

    x, w, y = operands()
    try:
        torch.manual_seed(1)
        use(F.linear(x, w), y, x, w)
    except RuntimeError:
        return None  # a write has spoilt what the backward needs, in eager mode too
    return use


def gradients(loss, x, w, seed):
    if seed % 3:
        return torch.autograd.grad(loss, (x, w), materialize_grads=True)
    return torch.autograd.backward(
        loss, torch.ones((), dtype=loss.dtype)
    )  # with no __torch_function__


def check(seeds, **how):
    programs = {seed: use for seed in seeds if (use := program(seed))}
    assert len(programs) > len(seeds) / 2
    for seed, use in programs.items():
        print("seed", seed)
        same_as_plain(use, rtol=1e-4, atol=1e-5, equal_nan=True, **how)


@pytest.mark.parametrize("part", range(4))
def test_random_uses_give_what_a_plain_tensor_gives(part):
    check(SEEDS[part::4])


@pytest.mark.usefixtures("no_codegen")
def test_and_do_so_when_the_record_is_compiled():
    check(SEEDS[: len(SEEDS) // 25], compiled=True)

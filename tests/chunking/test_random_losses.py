"""Seeded random losses that slice, permute and reshape their logits, against eager.

FXGRAFT_LOSS_SEEDS=0:500 widens the run.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.loss_heads import Head, run
from fxgraft.testing import Host
from support.losses import OPTIONS, assert_same

VOCAB = 72
SEEDS = range(*map(int, os.environ.get("FXGRAFT_LOSS_SEEDS", "0:10").split(":")))


def move(rng, z):
    """A function that moves the rows of logits like ``z``, and of their labels alike."""
    rank = z.ndim - 1
    dim, other = rng.randrange(rank), rng.randrange(rank)
    size = z.shape[dim]
    start, step = rng.randrange(size), rng.choice([1, 1, 2])
    cut = (slice(None),) * dim + (slice(start, rng.randint(start + 1, size + 1), step),)
    choices = [
        lambda t: t[cut],
        lambda t: t.transpose(dim, other),
        lambda t: t.flatten(0, rank - 1),
        lambda t: t.unsqueeze(dim),
        lambda t: t.contiguous(),
        lambda t: t.chunk(2, dim)[-1],
    ]
    choices += [lambda t: t.select(dim, start - size)] * (rank > 1)
    choices += [lambda t: t.unflatten(dim, (2, -1))] * (size % 2 == 0)
    return rng.choice(choices)


def adjust(rng, z):
    """A pointwise or row-wise step, with a parameter that is broadcast along random dimensions."""
    side = torch.randn([rng.choice([1, size]) for size in z.shape][rng.randrange(z.ndim) :])
    choices = [
        lambda z, s: z + s,
        lambda z, s: z * s.sigmoid(),
        lambda z, s: torch.where(s > 0, z, z.tanh()),
        lambda z, s: z - z.mean(-1, keepdim=True),
        lambda z, s: F.layer_norm(z, (VOCAB,)),
        lambda z, s: z.flip(-1),
        lambda z, s: torch.cat([z[..., 8:], z[..., :8] * 2], -1),
        lambda z, s: z + z.sum(0, keepdim=True) / 50,
    ]
    return rng.choice(choices), side.requires_grad_(rng.random() < 0.5)


def summary(rng):
    picked = lambda z, y: z.log_softmax(-1).gather(-1, y[..., None])  # noqa: E731
    return rng.choice(
        [
            lambda z, y: F.cross_entropy(z.reshape(-1, VOCAB), y.reshape(-1)),
            lambda z, y: F.cross_entropy(z.movedim(-1, 1), y),
            lambda z, y: picked(z, y).mean(0).exp().sum(),
            lambda z, y: z.square().mean(),
            lambda z, y: z.reshape(-1).abs().sum() / 100,
            lambda z, y: z.amax(-1).sum() + z.max(),
            lambda z, y: z.softmax(-1).flatten(0, -2).sum(0).square().mean(),
        ]
    )


def random_loss(seed):
    rng = random.Random(seed)
    rows = rng.choice([(24,), (4, 6), (1, 12), (6, 4), (2, 3, 4), (4, 4)])
    branches, sides = [], []
    for _ in range(rng.choice([1, 1, 2])):
        z, steps = torch.zeros(*rows, VOCAB), []
        for _ in range(rng.randrange(5)):
            if rng.random() < 0.6:
                steps.append((move(rng, z), None))
                z = steps[-1][0](z)
            else:
                step, side = adjust(rng, z)
                steps.append((step, len(sides)))
                sides.append(side)
        branches.append((steps, summary(rng)))
    returns_logits = rng.random() < 0.2

    def loss(logits, labels, *sides):
        total = 0
        for steps, finish in branches:
            z, y = logits, labels
            for step, side in steps:
                z, y = (step(z), step(y)) if side is None else (step(z, sides[side]), y)
            total = total + finish(z, y)
        return (total, logits) if returns_logits else total

    inputs = torch.randn(*rows, 8, requires_grad=True), torch.randint(VOCAB, rows), *sides
    return Head(8, VOCAB, loss, bias=rng.random() < 0.5), inputs


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loss_matches_eager(seed):
    module, inputs = random_loss(seed)
    options = OPTIONS | {"chunking.chunk_bytes": 5 * VOCAB * 4}
    with fxgraft.record() as report:
        outputs, gradients = run(module, inputs, Host(options=options).compile(module), -2.5)
    print(report)
    expected_outputs, expected_gradients = run(module, inputs, upstream=-2.5)
    assert_same(outputs, expected_outputs, 1e-4)
    # A gradient that is zero in theory is rounding noise, so the tolerance here is absolute too.
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4)
    assert report.remarks

"""Seeded random losses that slice, permute, reshape and loop over their logits, against eager.

FXGRAFT_LOSS_SEEDS=0:500 widens the run.
"""

import functools
import itertools
import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.loss_heads import Head, run
from fxgraft.testing import Host
from support.losses import OPTIONS, assert_same_where_finite, strategies

VOCAB = 72
SEEDS = range(*map(int, os.environ.get("FXGRAFT_LOSS_SEEDS", "0:24").split(":")))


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


def picked(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None])[..., 0]


def ignoring(y):
    return y.masked_fill(y % 3 == 0, -100)


def token_losses(z, y):
    flat = F.cross_entropy(z.reshape(-1, VOCAB), ignoring(y).reshape(-1), reduction="none")
    return flat.view(y.shape)


def summary(rng):
    return rng.choice(
        [
            lambda z, y: F.cross_entropy(z.reshape(-1, VOCAB), y.reshape(-1)),
            lambda z, y: F.cross_entropy(z.movedim(-1, 1), y),
            lambda z, y: F.cross_entropy(z.movedim(-1, 1), ignoring(y), reduction="sum"),
            lambda z, y: picked(z, y).mean(0).exp().sum(),
            lambda z, y: z.square().mean(),
            lambda z, y: z.reshape(-1).abs().sum() / 100,
            lambda z, y: z.amax(-1).sum() + z.max(),
            lambda z, y: z.softmax(-1).flatten(0, -2).sum(0).square().mean(),
        ]
    )


def python_loop(rng, z):
    """A summary that scores the sequences of ``z`` one by one, and joins the scores."""
    dim = min(range(z.ndim - 1), key=lambda d: (z.shape[d] > 4, rng.random()))
    pieces = rng.choice(
        [
            lambda t: list(t.movedim(dim, 0)),
            lambda t: t.unbind(dim),
            lambda t: t.split(1, dim),
            lambda t: [t.select(dim, i) for i in reversed(range(t.shape[dim]))],
        ]
    )
    if z.ndim == 2 or z.shape[dim] > 4:
        pieces = lambda t: t.chunk(2, dim)[:1] * 2 if t.shape[dim] % 2 else t.chunk(2, dim)  # noqa: E731
    score = rng.choice(
        [
            picked,
            token_losses,
            lambda z, y: z.gather(-1, y[..., None])[..., 0] - z.logsumexp(-1),
            lambda z, y: picked(z, y).mean(-1, keepdim=True),
            lambda z, y: z.log_softmax(-1),
        ]
    )
    join = rng.choice([torch.stack, torch.stack, lambda s: torch.stack(s, -1), torch.cat, sum])
    finish = rng.choice([torch.mean, lambda t: t.square().mean(), lambda t: t.exp().sum()])
    return lambda z, y: finish(join([score(*pair) for pair in zip(pieces(z), pieces(y))]))


TAILS = [lambda t: t] * 4 + [
    torch.square,
    lambda t: F.softplus(t / 10),
    lambda t: t * (t / 9).cos(),
]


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
        branches.append((steps, python_loop(rng, z) if rng.random() < 0.4 else summary(rng)))
    returns_logits, tail = rng.random() < 0.2, rng.choice(TAILS)

    def loss(logits, labels, *sides):
        total = 0
        for steps, finish in branches:
            z, y = logits, labels
            for step, side in steps:
                z, y = (step(z), step(y)) if side is None else (step(z, sides[side]), y)
            total = total + finish(z, y)
        return (tail(total), logits) if returns_logits else tail(total)

    inputs = torch.randn(*rows, 8, requires_grad=True), torch.randint(VOCAB, rows), *sides
    return Head(8, VOCAB, loss, bias=rng.random() < 0.5), inputs


def is_chunked_and_right(seed, compile_with):
    torch.compiler.reset()
    torch.manual_seed(seed)
    module, inputs = random_loss(seed)
    compiled = compile_with(module, OPTIONS | {"chunking.chunk_bytes": 5 * VOCAB * 4})
    with fxgraft.record() as report:
        outputs, gradients = run(module, inputs, compiled, -2.5)
    print(seed, report)
    expected_outputs, finite = run(module, inputs, upstream=-2.5)
    torch.testing.assert_close(outputs, expected_outputs, rtol=1e-4, atol=1e-5)
    # A gradient that is zero in theory is rounding noise, so the tolerance here is absolute too.
    noise = 1e-4 * max(1, *(g.abs().max().item() for g in finite.values() if g is not None))
    torch.testing.assert_close(gradients, finite, rtol=1e-4, atol=noise)

    upstream = (math.inf, -math.inf, math.nan)[seed % 3]
    actual, expected = (run(module, inputs, call, upstream)[1] for call in (compiled, None))
    assert_same_where_finite(actual, expected, finite, noise)
    assert report.remarks and "cannot run" not in str(report)
    return bool(strategies(report))


@functools.cache
def interpreted(seed):
    return is_chunked_and_right(seed, lambda fn, options: Host(options=options).compile(fn))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loss_matches_eager(seed):
    interpreted(seed)


def test_most_random_losses_are_chunked():
    assert sum(map(interpreted, SEEDS)) >= 0.6 * len(SEEDS)


@pytest.mark.filterwarnings("error:fxgraft runs a chunked loss unfused")
@pytest.mark.parametrize("count", [1, pytest.param(len(SEEDS) // 4, marks=pytest.mark.thorough)])
def test_the_last_chunked_losses_match_eager_with_real_kernels(count):
    def compile_with(fn, options):
        return torch.compile(fn, backend="fxgraft", options=options)

    seeds = list(itertools.islice(filter(interpreted, reversed(SEEDS)), count))
    assert len(seeds) == count
    assert all(is_chunked_and_right(seed, compile_with) for seed in seeds)

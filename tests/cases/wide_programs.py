"""Small programs with one large tensor that is hard to split.

Each builder is ``build(rows, dim, vocab) -> (fn, inputs)``, and ``fn(*inputs)`` returns a loss.
The large tensor has about ``rows * vocab`` elements; ``rows % 64 == 0``.
Eager is the right answer.
"""

import math

import torch
import torch.nn.functional as F

BATCH = 4
LOSSES, WIDE = {}, {}


def _into(table):
    return lambda build: table.setdefault(build.__name__, build)


loss, wide = _into(LOSSES), _into(WIDE)


def param(*shape, scale=1.0):
    return (torch.randn(*shape) * scale).requires_grad_()


def head(rows, dim, vocab, batch=BATCH, ignored=0.25):
    labels = torch.randint(vocab, (batch, rows // batch))
    labels[torch.rand(labels.shape) < ignored] = -100
    return param(batch, rows // batch, dim), param(vocab, dim, scale=dim**-0.5), labels


def towers(rows, dim, vocab):
    n = math.isqrt(rows * vocab) // 8 * 8
    return param(n, dim), param(n, dim)


@loss
def loop_then_square(rows, dim, vocab):
    """Log-probs stacked from a loop over the batch."""

    def fn(h, w, y):
        picked = [z.log_softmax(-1).gather(-1, t[:, None])[:, 0] for z, t in zip(h @ w.T, y)]
        return torch.stack(picked).square().mean()

    return fn, head(rows, dim, vocab, ignored=0)


@loss
def select_then_project(rows, dim, vocab):
    """Ignored tokens are dropped before the head. Under Dynamo's
    ``capture_dynamic_output_shape_ops`` it is one graph whose row count depends on data."""

    def fn(h, w, y):
        live = y != -100
        return F.cross_entropy(h[live] @ w.T, y[live])

    return fn, head(rows, dim, vocab, ignored=0.1)


@loss
def symmetric_ranking(rows, dim, vocab):
    """CLIP's usual spelling: one score matrix, and a softmax along each of its dimensions."""

    def fn(a, b):
        z, y = 20 * (F.normalize(a) @ F.normalize(b).T), torch.arange(len(a))
        return F.cross_entropy(z, y) + F.cross_entropy(z.T, y)

    return fn, towers(rows, dim, vocab)


@loss
def max_pooled_logits(rows, dim, vocab):
    """Sparse retrieval: logits are max-pooled over the sequence, then ranked."""

    def fn(h, w, y):
        pooled = ((h @ w.T).relu().log1p() * (y >= 0)[..., None]).max(1).values
        queries, documents = pooled.chunk(2)
        return F.cross_entropy(queries @ documents.T / 50, torch.arange(len(queries)))

    return fn, head(rows, dim, vocab, batch=16)


@loss
def masked_assignment(rows, dim, vocab):
    """``z[mask] = value`` works element by element."""

    def fn(a, b):
        z = F.normalize(a) @ F.normalize(b).T
        z[z.detach() > 0.9] = -1.0
        return F.cross_entropy(20 * z, torch.arange(len(a)))

    return fn, towers(rows, dim, vocab)


@wide
def gated_mlp(rows, dim, vocab):
    """A gated MLP on a long sequence, whose inner activation is the large tensor."""

    def fn(x, gate, up, down):
        return (x + (F.silu(x @ gate.T) * (x @ up.T)) @ down.T).square().mean()

    inner = [param(vocab, dim, scale=dim**-0.5) for _ in range(2)]
    return fn, (param(1, rows, dim), *inner, param(dim, vocab, scale=vocab**-0.5))


@wide
def capped_attention(rows, dim, vocab):
    """Causal attention with a soft cap, which no fused attention kernel takes."""
    length = math.isqrt(rows * vocab // 4) // 8 * 8

    def fn(q, k, v):
        scores = 30 * torch.tanh(q @ k.mT / (30 * dim**0.5))
        position = torch.arange(length)
        scores = scores.masked_fill(position[:, None] < position, -torch.inf)
        return (scores.softmax(-1) @ v).square().mean()

    return fn, tuple(param(2, 2, length, dim) for _ in range(3))


@wide
def kernel_sum(rows, dim, vocab):
    """A Gaussian kernel matrix times a few vectors. The large tensor comes from no matmul."""

    def fn(x, y, weights):
        distances = (x[:, None] - y[None]).square().sum(-1)
        return ((-distances).exp() @ weights).square().mean()

    return fn, (param(rows, 3), param(vocab, 3), param(vocab, dim))


@loss
def diagonal_positives(rows, dim, vocab):
    """A contrastive loss that takes its positives from the diagonal."""

    def fn(a, b):
        z = 20 * (F.normalize(a) @ F.normalize(b).T)
        return (z.logsumexp(1) - z.diagonal()).mean()

    return fn, towers(rows, dim, vocab)


@loss
def hardest_negatives(rows, dim, vocab):
    """A maximum with its index along each dimension, so that one of them is split."""

    def fn(a, b):
        z = F.normalize(a) @ F.normalize(b).T
        down, across = z.max(0), z.min(1)
        weights = 1 + down.indices % 3
        return (down.values * weights).mean() - across.values.mean() + z.logsumexp(1).mean()

    return fn, towers(rows, dim, vocab)


@loss
def project_then_select(rows, dim, vocab):
    """Ignored tokens are dropped after the head, and after its softmax."""

    def fn(h, w, y):
        live = y != -100
        return F.nll_loss((h @ w.T).log_softmax(-1)[live], y[live])

    return fn, head(rows, dim, vocab, ignored=0.1)

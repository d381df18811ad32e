"""Further loss heads, in other layouts and spellings. Builders are as in ``loss_heads``."""

import torch
import torch.nn.functional as F
from torch import nn

from cases.loss_heads import (
    BATCH,
    IGNORE,
    Custom,
    Head,
    _batched,
    _flat,
    _mask,
    _register,
    _selected,
    _simple,
)

HEADS = {}
head = _register(HEADS)


def _on_batches(rows, dim, vocab, loss, *extra, bias=False):
    return Head(dim, vocab, loss, bias), (*_batched(rows, dim, vocab), *extra)


def _with_weight(fn, dim, vocab, inputs, **members):
    return Custom(fn, w=nn.Parameter(torch.randn(vocab, dim) / dim**0.5), **members), inputs


def _ce(z, y, **kwargs):
    return F.cross_entropy(z.flatten(0, -2), y.flatten(), **kwargs)


@head
def classes_in_dim_1(rows, dim, vocab):
    return _on_batches(rows, dim, vocab, lambda z, y: F.cross_entropy(z.transpose(1, 2), y))


@head
def shifted_and_transposed(rows, dim, vocab):
    def loss(z, y):
        return F.cross_entropy(z[:, :-1].permute(0, 2, 1), y[:, 1:], label_smoothing=0.1)

    return _on_batches(rows, dim, vocab, loss, bias=True)


@head
def time_major(rows, dim, vocab):
    return _on_batches(rows, dim, vocab, lambda z, y: _ce(z.transpose(0, 1), y.T))


@head
def time_major_shifted(rows, dim, vocab):
    return _on_batches(rows, dim, vocab, lambda z, y: _ce(z.transpose(0, 1)[:-1], y.T[1:]))


@head
def batch_of_one_shifted(rows, dim, vocab):
    x, y = _flat(rows, dim, vocab)
    inputs = x.detach()[None].requires_grad_(), y[None]
    return Head(dim, vocab, lambda z, y: _ce(z[:, :-1], y[:, 1:])), inputs


@head
def shifted_hidden_frozen_head(rows, dim, vocab):
    def fn(m, x, y):
        return _ce(x[:, :-1] @ m.w.detach().T, y[:, 1:])

    return _with_weight(fn, dim, vocab, _batched(rows, dim, vocab))


@head
def two_shifts(rows, dim, vocab):
    def loss(z, y):
        return _ce(z[:, :-1], y[:, 1:]) + 0.3 * _ce(z[:, :-2:2], y[:, 2::2])

    return _on_batches(rows, dim, vocab, loss)


@head
def shifted_and_returned(rows, dim, vocab):
    return _on_batches(rows, dim, vocab, lambda z, y: (_ce(z[:, :-1], y[:, 1:]), z))


@head
def detached_logits_returned(rows, dim, vocab):
    return _on_batches(rows, dim, vocab, lambda z, y: (_ce(z, y), z.detach()))


@head
def capped_logits_returned(rows, dim, vocab):
    def loss(z, y):
        z = 3.0 * torch.tanh(z / 3.0)
        return _ce(z, y), z

    return _on_batches(rows, dim, vocab, loss)


@head
def padded_vocabulary(rows, dim, vocab):
    return _simple(rows, dim, vocab, lambda z, y: _ce(z[:, : vocab - 8], y % (vocab - 8)))


@head
def banned_tokens(rows, dim, vocab):
    def loss(z, y, banned):
        return _ce(z.masked_fill(banned, -torch.inf), y | 1)

    return _simple(rows, dim, vocab, loss, torch.arange(vocab) % 4 == 0)


@head
def einsum(rows, dim, vocab):
    def fn(m, x, y):
        return _ce(torch.einsum("btd,vd->btv", x, m.w), y)

    return _with_weight(fn, dim, vocab, _batched(rows, dim, vocab))


@head
def weights_first(rows, dim, vocab):
    return _with_weight(lambda m, x, y: _ce((m.w @ x.T).T, y), dim, vocab, _flat(rows, dim, vocab))


@head
def arange_indexing(rows, dim, vocab):
    def loss(z, y):
        return -z.log_softmax(-1)[torch.arange(len(y)), y - vocab].mean()

    return _simple(rows, dim, vocab, loss)


@head
def arange_indexing_3d(rows, dim, vocab):
    def loss(z, y):
        b, t = torch.arange(y.shape[0])[:, None], torch.arange(y.shape[1])
        return (z.logsumexp(-1) - z[b, t, y]).mean()

    return _on_batches(rows, dim, vocab, loss)


@head
def one_hot(rows, dim, vocab):
    def loss(z, y):
        return -(F.one_hot(y, vocab) * z.log_softmax(-1)).sum(-1).mean()

    return _on_batches(rows, dim, vocab, loss)


@head
def smoothing_by_scatter(rows, dim, vocab):
    def loss(z, y):
        target = torch.full_like(z, 0.1 / vocab).scatter_(1, y[:, None], 0.9)
        return F.kl_div(z.log_softmax(-1), target, reduction="sum")

    return _simple(rows, dim, vocab, loss)


@head
def soft_targets_shifted(rows, dim, vocab):
    target = torch.randn(BATCH, rows // BATCH - 1, vocab).softmax(-1)

    def loss(z, y, target):
        return F.cross_entropy(z[:, :-1].flatten(0, 1), target.flatten(0, 1))

    return _on_batches(rows, dim, vocab, loss, target)


@head
def focal(rows, dim, vocab):
    def loss(z, y):
        ce = F.cross_entropy(z, y, reduction="none")
        return ((1 - torch.exp(-ce)) ** 2 * ce).mean()

    return _simple(rows, dim, vocab, loss)


@head
def entropy_bonus(rows, dim, vocab):
    def loss(z, y):
        entropy = -(z.softmax(-1) * z.log_softmax(-1)).sum((1, 2))
        return _ce(z, y) - 1e-3 * entropy.mean()

    return _on_batches(rows, dim, vocab, loss)


@head
def grpo(rows, dim, vocab):
    def loss(z, y, mask, advantage, old):
        ratio = (_selected(z[:, :-1] / 0.9, y[:, 1:]) - old).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return -((gain * mask).sum(1) / mask.sum(1)).mean()

    size = (BATCH, rows // BATCH - 1)
    old = 0.3 * torch.randn(size) - torch.tensor(vocab).log()
    return _on_batches(rows, dim, vocab, loss, _mask(*size), torch.randn(BATCH, 1), old)


@head
def orpo_on_halves(rows, dim, vocab):
    def loss(z, y):
        (chosen, rejected), (y1, y2) = z.chunk(2), y.chunk(2)
        margin = _selected(chosen, y1).mean(-1) - _selected(rejected, y2).mean(-1)
        return _ce(chosen, y1) - F.logsigmoid(margin).mean()

    return _on_batches(rows, dim, vocab, loss)


@head
def one_sequence_at_a_time(rows, dim, vocab):
    def loss(z, y):
        return sum(F.cross_entropy(z[i], y[i]) * (i + 1) for i in range(BATCH))

    return _on_batches(rows, dim, vocab, loss)


@head
def temperature_for_each_sequence(rows, dim, vocab):
    temperature = (torch.rand(BATCH, 1, 1) + 0.5).requires_grad_()
    return _on_batches(rows, dim, vocab, lambda z, y, t: _ce(z / t, y), temperature)


@head
def learned_temperature(rows, dim, vocab):
    def fn(m, x, y):
        return _ce(x @ m.w.T * m.scale.exp(), y)

    scale = nn.Parameter(torch.tensor(0.2))
    return _with_weight(fn, dim, vocab, _batched(rows, dim, vocab), scale=scale)


@head
def separate_bias_shifted(rows, dim, vocab):
    def fn(m, x, y):
        return _ce((x @ m.w.T)[:, :-1] + m.b, y[:, 1:])

    bias = nn.Parameter(torch.randn(vocab))
    return _with_weight(fn, dim, vocab, _batched(rows, dim, vocab), b=bias)


@head
def low_rank_adapter(rows, dim, vocab):
    def fn(m, x, y):
        return _ce(m.base(x) + 2.0 * m.up(m.down(x)), y)

    base = nn.Linear(dim, vocab).requires_grad_(False)
    down, up = nn.Linear(dim, 2, bias=False), nn.Linear(2, vocab, bias=False)
    return Custom(fn, base=base, down=down, up=up), _batched(rows, dim, vocab)


@head
def jensen_shannon_shifted(rows, dim, vocab):
    def fn(m, x, y, other):
        p, q = m.proj(x)[:, :-1].log_softmax(-1), m.second(other)[:, :-1].log_softmax(-1)
        mean = torch.logsumexp(torch.stack([p - 0.7, q - 0.7]), 0)
        terms = [F.kl_div(mean, r, log_target=True, reduction="sum") for r in (p, q)]
        return sum(terms) / y.numel() + F.nll_loss(p.flatten(0, 1), y[:, 1:].flatten())

    module = Custom(fn, proj=nn.Linear(dim, vocab), second=nn.Linear(2 * dim, vocab))
    return module, (*_batched(rows, dim, vocab), _batched(rows, 2 * dim, vocab)[0])


@head
def two_heads(rows, dim, vocab):
    def fn(m, x, y):
        return _ce(m.first(x), y) + 0.5 * _ce(m.second(x[:, :-1]), y[:, 1:])

    module = Custom(fn, first=nn.Linear(dim, vocab), second=nn.Linear(dim, vocab))
    return module, _batched(rows, dim, vocab)


@head
def codebooks(rows, dim, vocab):
    x, _ = _batched(rows, dim, vocab)
    y = torch.randint(vocab // 4, (*x.shape[:2], 4))
    return Head(dim, vocab, lambda z, y: F.cross_entropy(z.view(-1, vocab // 4), y.view(-1))), (
        x,
        y,
    )


@head
def flattened_mse(rows, dim, vocab):
    x, _ = _batched(rows, dim, vocab)
    return Head(dim, vocab, lambda z, t: F.mse_loss(z.view(-1), t)), (x, torch.randn(rows * vocab))


@head
def cosine_margin(rows, dim, vocab):
    def fn(m, x, y):
        z = F.normalize(x) @ F.normalize(m.w).T
        return _ce(8 * (z - 0.3 * F.one_hot(y, vocab)), y)

    return _with_weight(fn, dim, vocab, _flat(rows, dim, vocab))


@head
def top_k_metrics(rows, dim, vocab):
    def loss(z, y):
        hits = (z.topk(5).indices == y[:, None]).any(-1)
        return _ce(z, y) + 0.1 * z.max(-1).values.mean(), hits, z.detach().std(-1), z.detach().max()

    return _simple(rows, dim, vocab, loss)


@head
def all_labels_ignored(rows, dim, vocab):
    """The loss is NaN, and eager's gradients are zero."""
    x, y = _flat(rows, dim, vocab)
    return Head(dim, vocab, _ce), (x, torch.full_like(y, IGNORE))


@head
def load_balancing(rows, dim, vocab):
    """A total over the rows for each column comes back into the gradient."""

    def loss(z, y):
        return _ce(z, y) + z.softmax(-1).mean(0).square().sum() * vocab

    return _simple(rows, dim, vocab, loss)


@head
def checkpointed(rows, dim, vocab):
    def fn(m, x, y):
        return torch.utils.checkpoint.checkpoint(
            lambda x: _ce(x @ m.w.T, y), x, use_reentrant=False
        )

    return _with_weight(fn, dim, vocab, _flat(rows, dim, vocab))


@head
def float64(rows, dim, vocab):
    x, y = _flat(rows, dim, vocab)
    return Head(dim, vocab, _ce).double(), (x.detach().double().requires_grad_(), y)


@head
def after_an_mlp(rows, dim, vocab):
    def fn(m, x, y):
        return _ce(m.mlp(x) @ m.w.T, y)

    mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
    return _with_weight(fn, dim, vocab, _batched(rows, dim, vocab), mlp=mlp)

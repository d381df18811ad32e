"""Small lazy logits, made with no compile, and a comparison with plain ones."""

import contextlib

import torch
import torch.nn.functional as F

import fxgraft
from fxgraft_lazy.handles import memory_of
from fxgraft_lazy.rules import Rules
from fxgraft_lazy.tensor import start

B, T, D, V = 3, 8, 4, 96
OPTIONS = {"lazy.min_bytes": 5 * V * 4, "on_error": "raise", "chunking.chunk_bytes": 5 * V * 4}
NO_RULES = Rules(lambda hook, **arguments: None)


def lazy_linear(x, w):
    options = {"on_error": "raise", "chunking.chunk_bytes": 5 * V * 4}
    return start(options, NO_RULES, (*x.shape[:-1], len(w)), F.linear, (x, w), {})


def operands(seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, w = (torch.randn(s, generator=generator).requires_grad_() for s in ((B, T, D), (V, D)))
    return x, w, torch.randint(V, (B, T), generator=generator)


def loss_of(z, y):
    return F.cross_entropy(z.flatten(0, 1), y.flatten())


def is_lazy(tensor):
    """Whether it has no values yet."""
    return memory_of(tensor) is not None


def computed_for(report):
    """The ops for which lazy logits were computed whole."""
    return [r.data["op"] for r in report.remarks if (r.plugin, r.stage) == ("lazy", "run")]


def same_as_plain(use, head=lazy_linear, compiled=False, **tolerance):
    """``use(z, y, x, w)`` must return the same for lazy logits, and leave the same gradients.

    Unless ``compiled``, the records run in eager mode. Returns ``computed_for``.
    """
    outcomes = []
    stance = (
        contextlib.nullcontext if compiled else lambda: torch.compiler.set_stance("force_eager")
    )
    for linear in (F.linear, head):
        x, w, y = operands()
        torch.manual_seed(1)
        with fxgraft.record() as report, stance():
            z = linear(x, w)
            assert is_lazy(z) == (linear is head)
            outcomes.append(plain((use(z, y, x, w), x.grad, w.grad)))
    torch.testing.assert_close(outcomes[1], outcomes[0], **tolerance)
    return computed_for(report)


def plain(nested):
    def read(tensor):
        return torch.tensor(tensor.tolist(), dtype=tensor.dtype).view(tensor.shape)

    return torch.utils._pytree.tree_map_only(torch.Tensor, read, nested)

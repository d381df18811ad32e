"""Uses of logits that depend on each result having its own place in autograd from the start.

Each is ``trap(head, h, w, y)``, where ``head(h, w)`` gives logits. It must return the same with a
plain ``head`` as with one compiled under OPTIONS.
"""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

OPTIONS = {"enable": ["lazy"], "lazy.min_bytes": 1024, "chunking.chunk_bytes": 16384}
TRAPS = {}
ce = F.cross_entropy


def trap(fn):
    return TRAPS.setdefault(fn.__name__, fn)


def plain_head(h, w):
    return F.linear(h.tanh(), w)


def inputs():
    torch.manual_seed(0)
    return (
        torch.randn(128, 8, requires_grad=True),
        torch.randn(256, 8, requires_grad=True),
        torch.randint(256, (128,)),
    )


@trap
def unused_metric(head, h, w, y):
    """The entropy's gradient is NaN, so it must take no part in the backward."""
    z = head(h, w) * 30
    loss, p = ce(z, y), z.softmax(-1)
    entropy = -(p * p.log()).sum(-1).mean()  # noqa: F841
    loss.backward()
    return w.grad


@trap
def unused_parameter(head, h, w, y):
    """Its gradient is None, and not zeros."""
    z, t = head(h, w), torch.ones((), requires_grad=True)
    loss, calibration = ce(z, y), ce(z.detach() / t, y)  # noqa: F841
    loss.backward()
    return t.grad


@trap
def two_backwards(head, h, w, y):
    """The two losses share no node, so neither needs retain_graph."""
    z, t = head(h, w), torch.ones((), requires_grad=True)
    loss, calibration = ce(z, y), ce(z.detach() / t, y)
    loss.backward()
    calibration.backward()
    return t.grad


@trap
def checkpointed_loss(head, h, w, y):
    """The recomputation must save the same tensors as the forward did."""
    teacher = torch.randn(128, 256, requires_grad=True)
    loss = lambda z, t: -(z.log_softmax(-1) * t.softmax(-1)).sum(-1).mean()  # noqa: E731
    checkpoint(loss, head(h, w), teacher, use_reentrant=False).backward()
    return teacher.grad


@trap
def checkpointed_head(head, h, w, y):
    checkpoint(
        lambda h: ce(head(h, w), y) + (h * 2).sin().mean(), h, use_reentrant=False
    ).backward()
    return h.grad


@trap
def masked_rows(head, h, w, y):
    """The picked rows' gradient must not bypass the logits."""
    z, live = head(h, w), y > 128
    return torch.autograd.grad(ce(z[live], y[live]) + 1e-2 * z.pow(2).mean(), z)[0]


@trap
def view_made_without_grad(head, h, w, y):
    """No gradient flows through the target."""
    z = head(h, w)
    with torch.no_grad():
        target = z[1:]
    (ce(z, y) + target[y[1:] > 128].pow(2).mean()).backward()
    return w.grad


@trap
def hook_on_the_loss(head, h, w, y):
    z = head(h, w)
    loss = ce(z, y)
    loss.register_hook(lambda g: g * 3)
    z.retain_grad()
    loss.backward()
    return w.grad


@trap
def gradient_after_a_read(head, h, w, y):
    z = head(h, w)
    total = z.logsumexp(-1)
    loss = (total - z.gather(1, y[:, None])[:, 0]).mean()
    loss.item()
    return torch.autograd.grad(loss, total, allow_unused=True)[0]


@trap
def leaf_like_the_logits(head, h, w, y):
    z = head(h, w)
    delta = torch.zeros_like(z, requires_grad=True)
    ce(z + delta, y).backward()
    return delta.grad


@trap
def compiled_loss_under_a_default_device(head, h, w, y):
    loss = lambda z: ce(z.view(-1, z.shape[-1]), y)  # noqa: E731
    torch.set_default_device("cpu")
    try:
        return torch.autograd.grad(
            torch.compile(loss, backend="fxgraft", options=OPTIONS)(head(h, w)), w
        )[0]
    finally:
        torch.set_default_device(None)


@trap
def running_centre(head, h, w, y):
    """Assigning to .data takes a storage, and tells no subclass."""
    centre = torch.zeros(256)
    centre.data = 0.9 * centre + 0.1 * head(h, w).detach().mean(0)
    return centre + 0

"""Ways in which training code uses logits outside the model, for tests and benchmarks.

Each is ``step(wrap, data)`` and returns a function that does one forward and backward. ``wrap``
compiles a function, or leaves it as it is. The function returns what the loop would log.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

STEPS = {}


def case(function):
    return STEPS.setdefault(function.__name__, function)


class Data(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor
    other: torch.Tensor
    """The weights of a teacher or a reference."""
    y: torch.Tensor


def make_data(batch=4, length=512, width=32, vocabulary=16384):
    x, y = torch.randn(batch, length, width), torch.randint(vocabulary, (batch, length))
    w, other = (torch.randn(vocabulary, width) / width**0.5 for _ in range(2))
    return Data(x.requires_grad_(), w.requires_grad_(), other, y)


def model(x, w):
    return F.linear(x.tanh(), w)


def shifted(z, y):
    return F.cross_entropy(z[:, :-1].float().reshape(-1, z.shape[-1]), y[:, 1:].reshape(-1))


def log_probabilities(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None])[..., 0]


def outside(loss):
    """The model is compiled. ``loss(z, data)`` is not, and may return metrics after the loss."""

    def step(wrap, data):
        forward = wrap(model)
        return lambda: trained(loss(forward(data.x, data.w), data))

    return STEPS.setdefault(loss.__name__, step)


def trained(results):
    loss, *metrics = results if isinstance(results, tuple) else (results,)
    (loss / 4).backward()
    return [result.item() for result in (loss, *metrics)]


@case
def loss_and_logits_returned(wrap, data):
    forward = wrap(lambda x, w, y: (shifted(z := model(x, w), y), z))
    return lambda: trained(forward(data.x, data.w, data.y)[0])


@outside
def eager_loss(z, data):
    return shifted(z, data.y)


@case
def compiled_loss(wrap, data):
    forward, loss = wrap(model), wrap(shifted, fullgraph=True)
    return lambda: trained(loss(forward(data.x, data.w), data.y))


@outside
def accuracy_and_entropy(z, data):
    accuracy = (z.argmax(-1) == data.y).float().mean()
    entropy = -(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()
    return shifted(z, data.y), accuracy, entropy


@outside
def token_mask(z, data):
    keep = data.y[:, 1:] % 4 > 0
    return F.cross_entropy(z[:, :-1][keep], data.y[:, 1:][keep])


@outside
def loop_over_the_batch(z, data):
    rows = [row.gather(-1, y[:, None])[:, 0] - row.logsumexp(-1) for row, y in zip(z, data.y)]
    return -torch.stack(rows).mean()


@outside
def temperature_in_place(z, data):
    z.div_(0.7)
    return shifted(z, data.y)


@outside
def temperature_in_place_on_a_view(z, data):
    rows = z.view(data.y.numel(), -1).div_(0.7)
    return F.cross_entropy(rows, data.y.flatten())


@outside
def writes_to_slices(z, data):
    z[..., :100] = -30.0
    z[:, :-1] /= 0.7
    return shifted(z, data.y)


@outside
def entropy_in_a_loop_whose_variables_stay(z, data):
    """As GRPO trainers compute it. The last ``rows`` and ``q`` are alive in the backward."""
    entropies = []
    with torch.no_grad():
        for rows in z.reshape(-1, z.shape[-1]).split(data.y.numel() // 8):
            q = rows.log_softmax(-1)
            entropies.append(-(q.exp() * q).sum(-1))
    loss = shifted(z, data.y)
    loss.register_hook(lambda gradient, alive=(rows, q): None)
    return loss, torch.cat(entropies).mean()


@outside
def loss_read_before_its_backward(z, data):
    loss = shifted(z, data.y)
    assert loss.item() > 0
    return loss


@outside
def squares_read_before_their_backward(z, data):
    loss = z.square().mean()
    assert loss.item() > 0
    return loss


@outside
def softmax_by_hand(z, data):
    z = z - z.max(-1, keepdim=True).values
    return (z.exp().sum(-1).log() - z.gather(-1, data.y[..., None])[..., 0]).mean()


@outside
def hooks_that_read_no_value(z, data):
    """As FSDP2 has on a model's outputs."""
    z.register_hook(lambda gradient: gradient)
    z.register_hook(lambda gradient: 2 * gradient)
    return shifted(z, data.y)


class Sink(torch.autograd.Function):
    """As DDP has, to find unused parameters."""

    forward = staticmethod(lambda ctx, z: z.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


@outside
def a_function_that_passes_them_on(z, data):
    return shifted(Sink.apply(z), data.y)


@outside
def checkpointed_loss(z, data):
    return checkpoint(shifted, z, data.y, use_reentrant=False)


@outside
def mask_after_a_soft_cap_beside_all_rows(z, data):
    z, keep = 3 * (z / 3).tanh(), data.y % 4 > 0
    return F.cross_entropy(z[keep], data.y[keep]) + z.logsumexp(-1).square().mean()


@case
def dpo(wrap, data):
    forward = wrap(model)

    def run():
        policy = log_probabilities(forward(data.x, data.w), data.y).sum(-1)
        with torch.no_grad():
            reference = log_probabilities(forward(data.x, data.other), data.y).sum(-1)
        chosen, rejected = (policy - reference).chunk(2)
        return trained(-F.logsigmoid(0.01 * (chosen - rejected)).mean())

    return run


@case
def distillation(wrap, data):
    student, teacher = wrap(model), wrap(lambda x, w: F.linear(x.sin(), w))

    def run():
        with torch.no_grad():
            targets = (teacher(data.x, data.other) / 2).softmax(-1)
        z = student(data.x, data.w)
        divergence = F.kl_div((z / 2).log_softmax(-1), targets, reduction="sum") / data.y.numel()
        return trained(divergence + shifted(z, data.y))

    return run


@case
def head_compiled_by_itself(wrap, data):
    head = wrap(lambda hidden, w: F.linear(hidden, w))
    return lambda: trained(shifted(head(data.x.tanh(), data.w), data.y))

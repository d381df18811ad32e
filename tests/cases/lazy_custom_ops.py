"""A stranger's plugin: custom ops for logits, and the rules that say how they split."""

import torch
from torch import Tensor
from torch.library import custom_op

import fxgraft

ops = torch.ops.stranger


def like_first(z, *others, **named):
    return torch.empty_like(z)


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*(item for item in inputs if torch.is_tensor(item)))
    ctx.numbers = [item for item in inputs if not torch.is_tensor(item)]


@custom_op("stranger::cap", mutates_args=())
def cap(z: Tensor, limit: float = 2.0) -> Tensor:
    """Its backward is a custom op too."""
    return limit * torch.tanh(z / limit)


@custom_op("stranger::cap_backward", mutates_args=())
def cap_backward(z: Tensor, gradient: Tensor, limit: float) -> Tensor:
    return torch.empty_like(z).copy_(gradient * (1 - torch.tanh(z / limit).square()))


cap.register_autograd(
    lambda ctx, gradient: (cap_backward(*ctx.saved_tensors, gradient, *ctx.numbers), None),
    setup_context=save_inputs,
)


@custom_op("stranger::new_scale", mutates_args=())
def scale(z: Tensor, step: Tensor) -> Tensor:
    """A weight for each column, and a backward in ATen ops. Its names mean other things in ATen."""
    return z * step


def _scale_backward(ctx, gradient):
    z, step = ctx.saved_tensors
    return gradient * step, (gradient * z).sum(list(range(z.dim() - 1)))


scale.register_autograd(_scale_backward, setup_context=save_inputs)


@custom_op("stranger::row_loss", mutates_args=())
def row_loss(z: Tensor, labels: Tensor) -> Tensor:
    return z.logsumexp(-1) - z.gather(-1, labels[..., None])[..., 0]


@custom_op("stranger::row_loss_backward", mutates_args=())
def row_loss_backward(z: Tensor, labels: Tensor, gradient: Tensor) -> Tensor:
    ones = torch.ones_like(gradient)[..., None]
    return z.softmax(-1).scatter_add_(-1, labels[..., None], -ones).mul_(gradient[..., None])


row_loss.register_fake(lambda z, labels: z.new_empty(labels.shape))
row_loss_backward.register_fake(lambda z, labels, gradient: z.new_empty(z.shape))
row_loss.register_autograd(
    lambda ctx, gradient: (row_loss_backward(*ctx.saved_tensors, gradient), None),
    setup_context=save_inputs,
)


@custom_op("stranger::normalise", mutates_args=())
def normalise(z: Tensor) -> tuple[Tensor, Tensor]:
    """One result is as large as the logits, and one has a number for each row."""
    return z.log_softmax(-1), z.logsumexp(-1)


def _normalise_backward(ctx, of_logs, of_totals):
    factor = of_totals[..., None] - of_logs.sum(-1, keepdim=True)
    return of_logs + ctx.saved_tensors[0].exp() * factor


normalise.register_fake(lambda z: (z.new_empty(z.shape), z.new_empty(z.shape[:-1])))
normalise.register_autograd(
    _normalise_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[0])
)


@custom_op("stranger::best", mutates_args=())
def best(z: Tensor, *, count: int) -> list[Tensor]:
    """A list of results, one of them of integers, and no backward."""
    return list(z.topk(count))


best.register_fake(lambda z, *, count: list(z.topk(count)))


@custom_op("stranger::halve", mutates_args=["z"])
def halve(z: Tensor) -> None:
    z.div_(2)


@custom_op("stranger::noise", mutates_args=())
def noise(z: Tensor) -> Tensor:
    """It draws, with no tag that says so, and has no rule."""
    return z + torch.rand_like(z)


@custom_op("stranger::tagged_noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def tagged_noise(z: Tensor) -> Tensor:
    """It says that it draws, and has a rule all the same."""
    return z + torch.rand_like(z)


@custom_op("stranger::centre", mutates_args=())
def centre(z: Tensor) -> Tensor:
    """It mixes the rows, and its rule refuses."""
    return z - z.mean(0)


noise.register_autograd(lambda ctx, gradient: gradient)
tagged_noise.register_autograd(lambda ctx, gradient: gradient)
centre.register_autograd(lambda ctx, gradient: gradient - gradient.mean(0))
for op in (cap, cap_backward, scale, noise, tagged_noise, centre):
    op.register_fake(like_first)

ALONG_ROWS = {
    ops.cap.default: 1,
    ops.cap_backward.default: 2,
    ops.new_scale.default: 1,
    ops.row_loss.default: 2,
    ops.row_loss_backward.default: 3,
    ops.normalise.default: 1,
    ops.best.default: 1,
    ops.halve.default: 1,
    ops.tagged_noise.default: 1,
}
"""Each with the number of its first arguments that have the rows."""


@fxgraft.hookimpl
def propagate_chunk(node, splits):
    if node.target is ops.centre.default:
        return fxgraft.Refuse("centre needs all the rows")
    if node.target not in ALONG_ROWS:
        return None
    dim, sliced = next(iter(splits.values())), node.args[: ALONG_ROWS[node.target]]
    is_last = dim == node.args[0].meta["val"].dim() - 1
    if set(splits.values()) != {dim} or not set(splits) <= set(sliced):
        return fxgraft.Refuse("its operands must be split alike")
    if is_last and node.target not in (ops.cap.default, ops.cap_backward.default):
        return fxgraft.Refuse("it needs whole rows")
    output = (dim, dim) if node.target in (ops.normalise.default, ops.best.default) else dim
    return fxgraft.Split(output, dict.fromkeys(sliced, dim))


@fxgraft.hookimpl
def propagate_scale(node, scales):
    position = {ops.cap_backward.default: 1, ops.row_loss_backward.default: 2}.get(node.target)
    is_linear = position is not None and list(scales) == [node.args[position]]
    return scales[node.args[position]] if is_linear else None

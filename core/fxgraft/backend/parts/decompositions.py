"""Takes out of an op what would keep it from running on some of the rows."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._inductor import config

from fxgraft.graph import guess_size

aten = torch.ops.aten
VOCABULARY = 2048
"""A loss over this many classes or more is left whole, for a pass to chunk."""
_LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits soft_margin_loss"
_NO_REDUCTION, _MEAN = 0, 1


def decompositions() -> dict[Any, Any]:
    table = get_decompositions([getattr(aten, name) for name in _LOSSES.split()])
    for op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        table[op] = partial(_nll, op)
    for name in ("index_add", "scatter_add"):
        table[getattr(aten, name).default] = partial(_added, getattr(aten, f"{name}_").default)
    for name, fill in (("zeros", 0), ("ones", 1)):
        table[getattr(aten, f"{name}_like").default] = partial(_full_like, fill=fill)
        table[getattr(aten, f"new_{name}").default] = partial(_new_full, fill=fill)
    table[aten.new_empty.default] = partial(_new_full, fill=0)
    table |= {aten.full_like.default: _full_like, aten.new_full.default: _new_full}
    table |= {aten.mean.default: _mean, aten.mean.dim: _mean}
    table |= {aten.native_group_norm.default: _group_norm, aten.convolution.default: _convolution}
    return table | ({aten.native_dropout.default: _dropout} if config.fallback_random else {})


def _nll(op: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    """Each label's loss, and then their sum."""
    if reduction == _NO_REDUCTION or x.dim() < 2 or guess_size(x.shape[1]) >= VOCABULARY:
        return NotImplemented
    wide, weights = torch.promote_types(x.dtype, torch.float32), target != ignored
    if weight is not None:
        weights = torch.where(weights, weight[torch.where(weights, target, 0).long()], 0)
    loss = op(x, target, weight, _NO_REDUCTION, ignored)[0].sum(dtype=wide)
    total = weights.sum(dtype=wide)
    return (loss / total if reduction == _MEAN else loss).to(x.dtype), total.to(x.dtype)


def _new_full(
    x: Any, size: Any, fill: Any, *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    """It need not wait for a tensor that only gives it its type."""
    return torch.full(size, fill, dtype=dtype or x.dtype, device=device or x.device)


def _full_like(x: Any, fill: Any, *, memory_format: Any = None, **named: Any) -> Any:
    is_plain = x.is_contiguous() and memory_format in (None, torch.preserve_format)
    return _new_full(x, x.shape, fill, **named) if is_plain else NotImplemented


def _mean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not x.dim():
        return NotImplemented
    dims, dtype = dim or [*range(x.dim())], dtype or x.dtype
    total = x.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / math.prod(x.shape[d] for d in dims)).to(dtype)


def _added(in_place: Any, base: Any, *rest: Any, **named: Any) -> Any:
    zeros = torch.zeros(base.shape, dtype=base.dtype, device=base.device)
    return base + in_place(zeros, *rest, **named)


def _group_norm(
    x: Any, weight: Any, bias: Any, count: Any, channels: int, pixels: Any, groups: int, eps: float
) -> Any:
    wide = x.reshape(count, groups, channels // groups, pixels)
    wide = wide.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, (2, 3), correction=0, keepdim=True)
    normal = ((wide - mean) * (scale := (variance + eps).rsqrt())).reshape(x.shape)
    shape = (channels, *[1] * (x.dim() - 2))
    normal = normal if weight is None else normal * weight.view(shape)
    normal = normal if bias is None else normal + bias.view(shape)
    return normal.to(x.dtype), mean.view(count, groups), scale.view(count, groups)


def _convolution(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """In a sum over parts of the channels, the bias must be added once."""
    if bias is None or x.dtype != torch.float32 or guess_size(x.shape[0]) > 1:
        return NotImplemented
    return aten.convolution.default(x, weight, None, *rest) + bias.view(-1, *[1] * (x.dim() - 2))


def _dropout(x: Any, p: float, train: bool | None) -> Any:
    """Eager draws for all rows at once, so that mask is drawn before the parts run."""
    if train is False or not 0 < p < 1 or getattr(x, "is_blank", False):
        return NotImplemented
    like = torch.empty_like(x)
    blank: Any = torch.empty_strided(like.shape, like.stride(), dtype=x.dtype, device=x.device)
    blank.is_blank = True
    mask = aten.native_dropout.default(blank, p, True)[1]
    return x * mask * (1 / (1 - p)), mask

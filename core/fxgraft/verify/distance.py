"""How far one result is from another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxgraft.inductor.eager import inner_tensors

_BLOCK = 1 << 20
_SIZE_OF_ZEROS = 1e-3
_FLOOR = {8: 1e-9, 4: 5e-5}


class Distance(NamedTuple):
    """An element's error is relative to its size plus the tensor's median size.

    That keeps the elements near zero from failing, and a mask of -1e9 from excusing the rest.
    """

    worst: float = 0.0
    mean: float = 0.0
    absolute: float = 0.0
    expected: Any = None
    """With ``got``, the pair of elements whose error is the worst."""
    got: Any = None

    def __str__(self) -> str:
        got, expected = (
            f"{x:.6g}" if isinstance(x, float) else x for x in (self.got, self.expected)
        )
        pair = f"{got} in place of {expected}"
        return f"is off by up to {self.absolute:.3g} (relative error {self.worst:.3g}: {pair})"


def distance(expected: Any, got: Any) -> Distance:
    if not (torch.is_tensor(expected) and torch.is_tensor(got)):
        if isinstance(expected, float) and isinstance(got, float):
            return distance(*(torch.tensor(x, dtype=torch.float64) for x in (expected, got)))
        is_other = torch.is_tensor(expected) or torch.is_tensor(got)
        if is_other or (isinstance(expected, int) and expected != got):
            return Distance(math.inf, 1.0, math.inf, _brief(expected), _brief(got))
        return Distance()
    olds, news = inner_tensors(expected), inner_tensors(got)
    if list(map(_brief, olds)) != list(map(_brief, news)):
        return Distance(math.inf, 1.0, math.inf, _brief(expected), _brief(got))
    return max(map(_between, olds, news), key=lambda d: d.worst, default=Distance())


def floor(value: Any) -> float:
    """The error that passes with no second look."""
    if isinstance(value, float):
        return _FLOOR[8]
    if not (torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())):
        return 0.0
    info = torch.finfo(value.dtype)
    return _FLOOR.get(info.bits // 8, info.eps)


def has_numbers(value: Any) -> bool:
    """False for a result that is all NaN, which any wrong graph would match."""
    parts = inner_tensors(value) if torch.is_tensor(value) else []
    return not parts or any(not t.numel() or not (t != t).all() for t in parts)


def _brief(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if torch.is_tensor(value) else repr(value)


def _between(expected: Tensor, got: Tensor) -> Distance:
    if torch.equal(expected, got):
        return Distance()
    if expected.is_complex():
        expected, got = (torch.view_as_real(t.resolve_conj()) for t in (expected, got))
    expected, got = expected.flatten(), got.flatten()
    worst, total, absolute, where = 0.0, 0.0, 0.0, 0
    for start, errors, relative in _errors(expected, got):
        index = int(relative.argmax())
        if float(relative[index]) > worst:
            worst, where = float(relative[index]), start + index
        total += float(relative.clamp(max=1).sum())
        absolute = max(absolute, float(errors.max()))
    return Distance(worst, total / len(got), absolute, expected[where].item(), got[where].item())


def _errors(expected: Tensor, got: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """By blocks, since the result may be as large as the logits."""
    wide = torch.float64 if expected.itemsize == 8 else torch.float32
    typical = typical_size(expected) or _SIZE_OF_ZEROS
    for start in range(0, len(got), _BLOCK):
        old, new = expected[start : start + _BLOCK], got[start : start + _BLOCK]
        a, b = old.to(wide), new.to(wide)
        if not expected.is_floating_point():
            yield start, (a - b).abs(), (old != new).to(wide)
            continue
        # Whether an overflow ends as an infinity or as NaN depends on the order of a sum.
        same = (a == b) | (~a.isfinite() & ~b.isfinite() & (a.isnan() | b.isnan()))
        errors = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        relative = (errors / (a.abs() + typical)).nan_to_num(math.inf, math.inf)
        yield start, errors, relative.masked_fill(same, 0)


def typical_size(values: Tensor) -> float:
    """The median size of the elements that are not zero, which a mask of -1e9 does not move."""
    if not (values.is_floating_point() or values.is_complex()):
        return 0.0
    sizes = values.detach().flatten()[:: (values.numel() // _BLOCK) | 1]
    sizes = (sizes if sizes.itemsize >= 4 else sizes.float()).abs()
    sizes = sizes[(sizes > 0) & (sizes < 1e8)] if (sizes < 1e8).any() else sizes
    return float(sizes.median()) if len(sizes) else 0.0

"""Writes or adds a chunk's matmul into a buffer, which may be fp32 for 16-bit operands."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fxgraft.inductor import onednn

_STRIP = 512
_COLUMNS = 2048
_SMALL_PRODUCT = 1 << 24
"""Multiplications below which a library's speed matters less than the cost of a call."""


def write_product(
    out: Tensor, left: Tensor, right: Tensor, *, add: bool = False, exact: bool = False
) -> None:
    """``exact``: do not round a product of 16-bit operands to 16 bits on the way."""
    if out.is_cpu:
        _on_cpu(out, left, right, add, exact)
    elif out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(add))
    elif out.is_cuda:
        torch.addmm(out, left, right, beta=int(add), out_dtype=out.dtype, out=out)
    else:
        _upcast_in_strips(out, left, right, add)


def _on_cpu(out: Tensor, left: Tensor, right: Tensor, add: bool, exact: bool) -> None:
    if out.dtype != left.dtype:
        _widen(out, left, right, add, exact)
    elif _is_for_onednn(out, left):
        # oneDNN returns a new tensor, so work in strips that are small enough to stay in cache.
        for part, a, b, is_first in _strips(out, left, right):
            _put(part, onednn.matmul(a, b), add or not is_first)
    elif out.dtype == torch.float32 and not add:
        # BLAS clears its output before it writes. In strips, the second pass finds it in cache.
        for part, columns in zip(out.split(_COLUMNS, 1), right.split(_COLUMNS, 1)):
            part.addmm_(left, columns, beta=0)
    else:
        out.addmm_(left, right, beta=int(add))


def _is_for_onednn(out: Tensor, left: Tensor) -> bool:
    is_large = out.numel() * left.shape[1] >= _SMALL_PRODUCT
    return out.dtype == torch.float32 and is_large and onednn.outruns_blas()


def _upcast_in_strips(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    for part, a, b, is_first in _strips(out, left, right):
        part.addmm_(a.float(), b.float(), beta=int(add or not is_first))


def _widen(out: Tensor, left: Tensor, right: Tensor, add: bool, exact: bool) -> None:
    """A CPU has no matmul from 16 bits to fp32."""
    if not onednn.is_native(left.dtype):
        _upcast_in_strips(out, left, right, add)
        return
    strip = max(1, _STRIP * _STRIP * 2 // out.shape[1])
    for part, rows in zip(out.split(strip), left.split(strip)):
        if not rows.is_contiguous():
            rows = rows.T.contiguous().T
        product = rows @ right
        _put(part, product, add)
        if exact:
            # addmm works in fp32 inside, so this yields what the first rounding lost.
            part.add_(product.addmm_(rows, right, beta=-1))


def _strips(
    out: Tensor, left: Tensor, right: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor, bool]]:
    """Cuts the longest dimension. The flag marks the first product for its part of ``out``."""
    (rows, depth), columns = left.shape, right.shape[1]
    for start in range(0, max(rows, depth, columns), _STRIP):
        cut = slice(start, start + _STRIP)
        if depth >= max(rows, columns):
            yield out, left[:, cut], right[cut], start == 0
        elif rows >= columns:
            yield out[cut], left[cut], right, True
        else:
            yield out[:, cut], left, right[:, cut], True


def _put(out: Tensor, product: Tensor, add: bool) -> None:
    if add:
        out.add_(product)
    else:
        out.copy_(product)

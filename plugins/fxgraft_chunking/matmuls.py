"""Writes or adds a chunk's matmul into a result, which may be fp32 for 16-bit operands."""

from __future__ import annotations

import torch
from torch import Tensor

_STRIP_BYTES = 1 << 21


def write_product(out: Tensor, left: Tensor, right: Tensor, add: bool, exact: bool) -> None:
    """``exact``: do not round a product of 16-bit operands to 16 bits on the way."""
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(add))
    elif out.is_cuda:
        torch.addmm(out, left, right, beta=int(add), out_dtype=out.dtype, out=out)
    else:
        # A CPU has no matmul from 16 bits to fp32. Go by strips that stay in cache.
        strip = max(1, _STRIP_BYTES // (4 * out.shape[1]))
        for part, rows in zip(out.split(strip), left.split(strip)):
            product = rows @ right
            if add:
                part.add_(product)
            else:
                part.copy_(product)
            if exact:
                # addmm works in fp32 inside, so this yields what the first rounding lost.
                part.add_(product.addmm_(rows, right, beta=-1))

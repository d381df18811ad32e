"""Keeps a 16-bit gradient as exact as eager's, in less memory than an fp32 copy would take.

A weight gradient is summed over the chunks in fp32. Kept apart, that sum would be alive beside its
16-bit result, at 6 bytes an element. An ``Accumulator`` keeps the first half of each row's columns
in the result's own memory and the rest in scratch, which is 4 bytes, and rounds in place.

A gradient that is scaled later should be rounded only once, after that. So it gets a *residual*
with 4 more bits of each element: the low bits of a byte serve the first half of the columns, and
the high bits the second.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft.inductor.kernels import RowKernel
from fxgraft_chunking.runtime.matmuls import Matmul
from fxgraft_chunking.runtime.stages import ALIGNMENT
from fxgraft_chunking.runtime.variants import source_hash

RESIDUAL_BITS, RESIDUAL_ZERO, RESIDUAL_UNIT = 4, 8, 2.0**-11
"""``exact = rounded * (1 + (bits - RESIDUAL_ZERO) * RESIDUAL_UNIT)``. bf16 errs by up to 2**-8."""
_CPU_STRIP, _GPU_STRIP = 1 << 16, 1 << 23
"""The elements that are rounded at a time, so that their temporaries stay in cache."""


class Accumulator:
    def __init__(self, result: Tensor, residual: Tensor | None) -> None:
        self._result, self._residual = result, residual
        if residual is not None:
            residual.untyped_storage().resize_(0)  # until the chunks have made room for it
        first = result.view(torch.float32)
        self._halves = first, torch.empty_like(first)

    def accumulate(self, matmul: Matmul, left: Tensor, right: Tensor, is_first: bool) -> None:
        for half, columns in zip(self._halves, right.chunk(2, 1)):
            matmul.accumulate(half, left, columns, is_first)

    def finish(self, on_cpu: bool) -> None:
        if self._residual is not None:
            self._residual.untyped_storage().resize_(self._residual.nbytes)
        round_into(self._halves, self._result, self._residual, on_cpu)


def round_into(
    parts: Sequence[Tensor], result: Tensor, residual: Tensor | None, on_cpu: bool
) -> None:
    """``parts`` hold the columns in fp32. A row of them may share memory with its own results."""
    outputs = [result] if residual is None else [result, residual]
    rows = max(1, (_CPU_STRIP if on_cpu else _GPU_STRIP) // result.shape[1] // ALIGNMENT)
    kind = result.dtype, residual is not None
    for strips in zip(*(tensor.split(rows * ALIGNMENT) for tensor in (*parts, *outputs))):
        given = strips[: len(parts)]
        if on_cpu:
            values = _rounded(*kind, *given)
        else:
            kernel = _kernel(*kind, len(parts), result.shape[1], result.device)
            values = kernel.prepare(given, ())(*given)
        for output, value in zip(strips[len(parts) :], values):
            output.copy_(value)


def _rounded(dtype: torch.dtype, with_residual: bool, *parts: Tensor) -> Any:
    total = torch.cat(parts, 1)
    if not with_residual:
        return [total.to(dtype)]
    low, high = (_residual(half) for half in total.chunk(2, 1))
    return [_as_bf16(total).to(dtype), (low + high * 2**RESIDUAL_BITS).to(torch.uint8)]


def _as_bf16(exact: Tensor) -> Tensor:
    """Inductor would drop a cast to 16 bits and back, so this rounds the bits."""
    rounded = ((exact.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
    return torch.where(exact.isnan(), exact, rounded)


def _residual(exact: Tensor) -> Tensor:
    steps = ((exact / _as_bf16(exact) - 1) / RESIDUAL_UNIT).nan_to_num(0, 0, 0).round()
    return (steps + RESIDUAL_ZERO).clamp(0, 2**RESIDUAL_BITS - 1)


@functools.lru_cache(maxsize=64)
def _kernel(dtype: torch.dtype, with_residual: bool, *layout: object) -> RowKernel:
    key = f"round {source_hash()} {dtype} {with_residual}"
    return RowKernel.cached(functools.partial(_rounded, dtype, with_residual), key)

"""Writes or adds a chunk's matmul into a buffer, which may be fp32 for 16-bit operands.

A CPU has several paths for that, and which is fastest differs between processors of one name. So
each kind of matmul is timed once, on a sample of its real operands.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fxgraft.inductor import onednn
from fxgraft.inductor.kernels import fastest

Path = Callable[[Tensor, Tensor, Tensor, bool], None]
"""Takes ``out``, ``left``, ``right``, and whether to add to ``out``."""

_STRIP = 512
_COLUMNS = 2048
_SMALL_PRODUCT = 1 << 24
"""Multiplications below which a library's speed matters less than the cost of a call."""
_SAMPLE_PRODUCT, _SAMPLE_SIDE = 1 << 28, 512
"""A sample takes a few milliseconds, and its temporaries a megabyte or two."""


class Matmul:
    """One matmul of a loop's body. Its first chunk decides the path for all."""

    def __init__(self, exact: bool = False) -> None:
        """``exact``: do not round a product of 16-bit operands to 16 bits on the way."""
        self._exact = exact
        self._path: Path | None = None

    def write(self, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
        if self._path is None:
            self._path = choose_path(out, left, right, self._exact)
        if bias is not None:
            out.copy_(bias)
        self._path(out, left, right, bias is not None)

    def accumulate(self, out: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
        if is_first:
            self.write(out, left, right)
        else:
            assert self._path is not None
            self._path(out, left, right, True)


def choose_path(out: Tensor, left: Tensor, right: Tensor, exact: bool) -> Path:
    """It may overwrite ``out``, and so needs no memory of its own to time the paths."""
    if not out.is_cpu:
        return _by_torch if out.is_cuda or out.dtype == left.dtype else _in_fp32_by_blas
    paths = _cpu_paths(out.dtype, left.dtype, exact)
    sizes = (*left.shape, right.shape[1])
    if math.prod(sizes) < _SMALL_PRODUCT:
        return next(iter(paths.values()))
    rows, depth, columns = sizes = _sample_sizes(sizes)
    sample = out[:rows, :columns], left[:rows, :depth], right[:depth, :columns]
    layouts = " ".join("rows" if t.stride(1) == 1 else "columns" for t in (left, right))
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    kind = (
        f"matmul of {left.dtype} by {layouts} into {out.dtype}, exact={exact}, "
        f"about {[2 ** round(math.log2(size)) for size in sizes]}, precision {precision}"
    )
    ways = {name: functools.partial(path, *sample, False) for name, path in paths.items()}
    return paths[fastest(kind, ways)]


def _cpu_paths(result: torch.dtype, operands: torch.dtype, exact: bool) -> dict[str, Path]:
    """The default comes first."""
    paths: dict[str, Path] = {}
    if result == operands:
        paths["torch"] = _in_strips_by_blas if result == torch.float32 else _by_torch
    elif onednn.is_native(operands):
        paths["torch"] = functools.partial(_widened, exact=exact)
    if operands in (torch.bfloat16, torch.float16):
        paths["fp32"] = _in_fp32_by_blas
    if operands in (torch.bfloat16, torch.float16, torch.float32) and _has_onednn():
        paths["onednn"] = _in_fp32_by_onednn
    return paths


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _sample_sizes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The longest dimension stays the longest, since the paths cut that one into strips."""
    longest = sizes.index(max(sizes))
    capped = [min(size, _SAMPLE_SIDE) for size in sizes]
    length = _SAMPLE_PRODUCT * capped[longest] // math.prod(capped)
    capped[longest] = min(sizes[longest], length)
    return tuple(capped)


def _by_torch(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(add))
    else:
        torch.addmm(out, left, right, beta=int(add), out_dtype=out.dtype, out=out)


def _in_strips_by_blas(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    if add:
        out.addmm_(left, right)
        return
    # BLAS clears its output before it writes. In strips, the second pass finds it in cache.
    for part, columns in zip(out.split(_COLUMNS, 1), right.split(_COLUMNS, 1)):
        part.addmm_(left, columns, beta=0)


def _widened(out: Tensor, left: Tensor, right: Tensor, add: bool, exact: bool) -> None:
    """A CPU has no matmul from 16 bits to fp32."""
    strip = max(1, _STRIP * _STRIP * 2 // out.shape[1])
    for part, rows in zip(out.split(strip), left.split(strip)):
        if not rows.is_contiguous():
            rows = rows.T.contiguous().T
        product = rows @ right
        _put(part, product, add)
        if exact:
            # addmm works in fp32 inside, so this yields what the first rounding lost.
            part.add_(product.addmm_(rows, right, beta=-1))


def _in_fp32(multiply: Path, out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """Works in strips that stay in cache. A 16-bit result is rounded once, as torch's is."""
    for part, terms in _strips(out, left, right):
        is_blank = not add and part.dtype != torch.float32
        total = part.new_empty(part.shape, dtype=torch.float32) if is_blank else part.float()
        for index, (a, b) in enumerate(terms):
            multiply(total, a.float(), b.float(), add or index > 0)
        if total is not part:
            part.copy_(total)


def _by_onednn(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    _put(out, onednn.matmul(left, right), add)


_in_fp32_by_blas = functools.partial(_in_fp32, _by_torch)
_in_fp32_by_onednn = functools.partial(_in_fp32, _by_onednn)


def _strips(
    out: Tensor, left: Tensor, right: Tensor
) -> Iterator[tuple[Tensor, list[tuple[Tensor, Tensor]]]]:
    """Cuts the longest dimension. Gives each part of ``out``, and the products that sum to it."""
    (rows, depth), columns = left.shape, right.shape[1]
    if depth >= max(rows, columns):
        yield out, list(zip(left.split(_STRIP, 1), right.split(_STRIP)))
    elif rows >= columns:
        right = right.float()  # once for all strips
        for part, a in zip(out.split(_STRIP), left.split(_STRIP)):
            yield part, [(a, right)]
    else:
        left = left.float()
        for part, b in zip(out.split(_STRIP, 1), right.split(_STRIP, 1)):
            yield part, [(left, b)]


def _put(out: Tensor, product: Tensor, add: bool) -> None:
    if add:
        out.add_(product)
    else:
        out.copy_(product)

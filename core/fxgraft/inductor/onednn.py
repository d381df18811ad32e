"""What oneDNN can do on this CPU, and its fp32 matmul for where torch's default BLAS is slow."""

from __future__ import annotations

import functools

import torch

from fxgraft.inductor.timing import fastest

__all__ = ["is_native", "matmul", "outruns_blas"]


def outruns_blas() -> bool:
    """Whether ``matmul`` is clearly faster here than ``torch.mm``, on operands that fit in cache.

    MKL leaves AVX-512 unused on some AMD processors. To time your own shapes, use ``fastest``.
    """
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    square = functools.cache(lambda: torch.ones(512, 512, dtype=torch.float32, device="cpu"))
    ways = {"torch": lambda: square() @ square(), "onednn": lambda: matmul(square(), square())}
    with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableAutocast():
        return fastest("square fp32 matmul", ways) == "onednn"


@functools.cache
def is_native(dtype: torch.dtype) -> bool:
    """Whether this CPU has a fast matmul for a 16-bit type."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # other strides take a reference kernel
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")

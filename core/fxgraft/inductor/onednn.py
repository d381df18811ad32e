"""What oneDNN can do on this CPU, and its fp32 matmul for where torch's default BLAS is slow."""

from __future__ import annotations

import functools

import torch

__all__ = ["is_native", "matmul", "outruns_blas"]


def outruns_blas() -> bool:
    """MKL leaves AVX-512 unused on AMD processors, where oneDNN is about twice as fast.

    The choice goes by the processor and not by a timing, so that results repeat.
    """
    return bool(torch.backends.mkldnn.enabled) and _is_mkl_on_amd()


@functools.cache
def _is_mkl_on_amd() -> bool:
    cpu: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return (
        "AMD" in str(cpu.get("cpu_name"))
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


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

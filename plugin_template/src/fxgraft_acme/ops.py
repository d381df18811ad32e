"""RMSNorm as two custom ops. They run the Triton kernels where they can, and else PyTorch.

The ops are registered on import, because a graph from the cache calls them with no pass run.
"""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_MAX_KERNEL_WIDTH = 65536  # a kernel holds a whole row at once


def can_use_triton(x: Tensor) -> bool:
    if not (_HAS_TRITON and x.numel() and x.shape[-1] <= _MAX_KERNEL_WIDTH):
        return False
    if os.environ.get("TRITON_INTERPRET") == "1":
        return x.is_cpu or x.is_cuda
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= (8, 0)


def _check(x: Tensor, weight: Tensor, grad: Tensor | None = None) -> None:
    """A kernel would read out of bounds where PyTorch broadcasts or raises."""
    if x.dim() == 0 or weight.shape != x.shape[-1:]:
        raise ValueError(f"a weight of shape {weight.shape} does not fit an input of {x.shape}")
    if grad is not None and grad.shape != x.shape:
        raise ValueError(f"a gradient of shape {grad.shape} does not fit an input of {x.shape}")
    if x.dtype not in DTYPES or weight.dtype not in DTYPES:
        raise TypeError(f"rms_norm takes fp32, fp16 and bf16, not {x.dtype} and {weight.dtype}")


@torch.library.custom_op("fxgraft_acme::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    _check(x, weight)
    if can_use_triton(x):
        from fxgraft_acme import kernels  # Triton loads only if it is used

        return kernels.forward(x, weight, eps)
    normed, _ = _normalize(x, eps)
    return (weight * normed.to(x.dtype)).contiguous()


@torch.library.custom_op("fxgraft_acme::rms_norm_backward", mutates_args=())
def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The gradients of ``x`` and of ``weight``. The second is fp32, so that chunks sum exactly."""
    _check(x, weight, grad)
    if can_use_triton(x):
        from fxgraft_acme import kernels

        return kernels.backward(grad, x, weight, eps)
    normed, rstd = _normalize(x, eps)
    inner = grad.float() * weight.float()
    dx = rstd * (inner - normed * (inner * normed).mean(-1, keepdim=True))
    return dx.to(x.dtype).contiguous(), (grad.float() * normed).sum_to_size(weight.shape)


def _normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    h = x.float()
    rstd = torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    return h * rstd, rstd


@rms_norm.register_fake
def _fake_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype))


@rms_norm_backward.register_fake
def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weight = ctx.saved_tensors
    dx, dweight = rms_norm_backward(grad, x, weight, ctx.eps)
    return dx, dweight.to(weight.dtype), None


rms_norm.register_autograd(_backward, setup_context=_save)

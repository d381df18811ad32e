"""What to look for in a model, in plain PyTorch, and what to put in its place."""

from __future__ import annotations

import torch
from torch import Tensor

import fxgraft
from fxgraft_acme import ops

patterns = fxgraft.PatternSet()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)
    return weight * h.to(x.dtype)


def example() -> tuple[Tensor, Tensor, float]:
    """The sizes, the dtypes and the number are placeholders: the pattern matches any."""
    return torch.empty(2, 4, 8), torch.empty(8), 1e-6


def fits_the_kernels(match: fxgraft.Match) -> bool | fxgraft.Refuse:
    x, weight = (node.meta["val"] for node in match.args[:2])
    if x.dim() == 0 or weight.shape != x.shape[-1:]:
        return fxgraft.Refuse("the weight must be a vector as long as the last dimension")
    if x.dtype not in ops.DTYPES or weight.dtype not in ops.DTYPES:
        return fxgraft.Refuse("the kernels take only fp32, fp16 and bf16")
    return True


@patterns.replace(rms_norm, example=example, check=fits_the_kernels)
def fused_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(x, weight, eps)

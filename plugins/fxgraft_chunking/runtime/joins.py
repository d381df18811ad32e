"""Combines the partial results of the chunks."""

from __future__ import annotations

import torch
from torch import Tensor


def join(kind: str, total: Tensor, partial: Tensor, is_first: bool) -> None:
    if is_first:
        total.copy_(partial)
    elif kind == "sum":
        total.add_(partial)
    elif kind == "logsumexp":
        largest = torch.maximum(total[0], partial[0])
        # Equal maxima need no factor, and may be infinite.
        sums = [s * torch.where(m == largest, 0, m - largest).exp() for m, s in (total, partial)]
        torch.stack([largest, sums[0] + sums[1]], out=total)
    else:
        (torch.maximum if kind == "amax" else torch.minimum)(total, partial, out=total)


def partial_softmax(scores: Tensor, dims: list[int]) -> Tensor:
    """The maximum, and the sum of the exponentials relative to it. "logsumexp" joins such pairs."""
    largest = scores.amax(dims, keepdim=True)
    shift = torch.where(largest.isinf(), 0, largest)
    return torch.stack([largest, (scores - shift).exp().sum(dims, keepdim=True)])

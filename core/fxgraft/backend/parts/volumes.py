"""Convolves a single volume on a CPU as a batch of its two halves.

torch gives a batch of one small volume to a kernel that copies each voxel once for each of the
filter's taps, which takes more memory than the whole batch did.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxgraft.backend.pieces.facts import example

aten = torch.ops.aten
_SMALL = 20480
"""Up to this product of the first four sizes, torch does not use oneDNN."""
_FEW_CHANNELS = 3


def in_halves(
    call: Callable[..., Node], x: Node, weight: Node, bias: Any, *rest: Any
) -> Node | None:
    """None for any other convolution. ``call`` adds an op to the graph."""
    stride, padding, dilation, is_transposed, _, _ = rest
    sizes, filters = example(x).shape, example(weight).shape
    if len(sizes) != 5 or not example(x).is_cpu or not all(type(size) is int for size in sizes):
        return None
    reach, depth = filters[2] - 1, sizes[2] + 2 * padding[0]
    if sizes[0] != 1 or is_transposed or (stride[0], dilation[0]) != (1, 1) or len(padding) != 3:
        return None
    if math.prod(sizes[:4]) > _SMALL or sizes[1] < _FEW_CHANNELS:
        return None
    half, is_odd = divmod(depth - reach, 2)
    if is_odd or not reach:
        return None
    padded = call(aten.constant_pad_nd.default, x, [0, 0, 0, 0, padding[0], padding[0]])
    halves = [call(aten.slice.Tensor, padded, 2, at, at + half + reach) for at in (0, half)]
    batch = call(aten.cat.default, halves)
    result = call(
        aten.convolution.default, batch, weight, bias, stride, [0, *padding[1:]], *rest[2:]
    )
    return call(aten.cat.default, [call(aten.slice.Tensor, result, 0, i, i + 1) for i in (0, 1)], 2)

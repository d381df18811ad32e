"""The groups of ops that the rules and the planner treat alike."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph import Effect, is_tensor, value
from fxgraft.inductor.ops import fma

aten, prims = torch.ops.aten, torch.ops.prims

MATMULS = (aten.mm, aten.addmm, aten.bmm)
RESHAPES = (aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze)
CASTS = (prims.convert_element_type, aten._to_copy)
FMA = fma.overloadpacket

IMMOVABLE = ~(Effect.OPAQUE | Effect.ASSERTS)
"""The effects that keep an op out of a loop, and in its own half of a training step."""


def aten_ops(names: str) -> list[Any]:
    return [getattr(aten, name) for name in names.split()]


def in_each_result(node: Node, dim: int) -> Any:
    """The ``output`` of a ``Split`` whose results all have the rows there."""
    return dim if is_tensor(node) else (dim,) * len(value(node))

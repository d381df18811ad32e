"""An op that carries a custom op, and has the tag that makes torch's partitioner replay it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxgraft.graph import size_hint
from fxgraft_remat import replay


def wrap(node: Node) -> Node:
    """Run a custom op inside ``_DRAW``, whose tag makes torch replay it, and return that call."""
    call = replay.describe(node)
    orders = json.dumps([_dim_order(source.meta["val"]) for source in call.tensors])
    return replay.run_inside(node, _DRAW, *call, orders, device=replay.generators(node)[-1])


def _dim_order(value: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if the tensor has gaps or overlaps."""
    strides, sizes = ([size_hint(n) or 0 for n in of] for of in (value.stride(), value.shape))
    order = sorted(range(value.ndim), key=lambda dim: -strides[dim])
    expected = 1
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != expected:
            return None
        expected *= sizes[dim]
    return order


def _laid_out(value: Tensor, order: list[int] | None) -> Tensor:
    if order is None:
        return value
    return value.permute(order).contiguous().permute([order.index(d) for d in range(value.ndim)])


def _draw(
    description: str, tensors: list[Tensor], sizes: list[int], orders: str, *, device: torch.device
) -> list[Tensor]:
    # Inductor may lay out the inputs of a replayed op as it likes. The op may rely on their
    # layout, which also decides which element gets which random number.
    return replay.RECORD(description, list(map(_laid_out, tensors, json.loads(orders))), sizes)


_LIBRARY = torch.library.Library("fxgraft_remat", "FRAGMENT")
_LIBRARY.define(
    "draw(str description, Tensor[] tensors, SymInt[] sizes, str orders, *, Device device)"
    " -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
_LIBRARY.impl("draw", _draw, "CompositeExplicitAutograd")
torch.library.register_fake("fxgraft_remat::draw", _draw, lib=_LIBRARY)
_DRAW: Callable[..., Any] = torch.ops.fxgraft_remat.draw.default

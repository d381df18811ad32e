"""Converts, in the graph, between a value's own shape and the packed one that a loop op takes.

A packed value is ``[base rows, inner, other dimensions]``, so that a chunk is a slice of its first
dimension. ``inner`` is left out where it is 1. ``plan.rows`` explains the terms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fxgraft.graph import Editor, shape
from fxgraft_chunking.plan.rows import Layout, Order
from fxgraft_chunking.rules.families import aten


def packing(dims: Sequence[int], inner: int, sizes: Sequence[Any]) -> tuple[list[int], list[Any]]:
    """The permutation that brings the row dimensions first, and the shape of one packed row."""
    others = [dim for dim in range(len(sizes)) if dim not in dims]
    return [*dims, *others], [inner] * (inner != 1) + [sizes[dim] for dim in others]


def inverse(permutation: Sequence[int]) -> list[int]:
    return [list(permutation).index(dim) for dim in range(len(permutation))]


def unpack(editor: Editor, packed: Node, layout: Layout, sizes: Sequence[Any]) -> Node:
    """A loop's result, back in the shape ``sizes``."""
    dims, _ = packing(layout.dims, layout.inner, sizes)
    held = _from_base(editor, layout.order, packed)
    return editor.permute(editor.reshape(held, [sizes[dim] for dim in dims]), inverse(dims))


def to_base(editor: Editor, order: Order | None, per_row: Node) -> Node:
    """Spread one entry for each row of ``order`` over the base rows, with 0 for those missing."""
    while order is not None:
        per_row = editor.reshape(per_row, order.result)
        if order.axes:
            per_row = editor.permute(per_row, inverse(order.axes))
        elif order.picks:
            zeros = editor.full(order.grid, 0, like=per_row)
            per_row = editor.call(aten.index_put.default, zeros, [order.picks], per_row)
        else:
            zeros = editor.full(order.grid, 0, like=per_row)
            per_row = editor.call(
                aten.slice_scatter.default, zeros, per_row, *order.slice_arguments()
            )
        order = order.parent
    return editor.reshape(per_row, [math.prod(shape(per_row))])


def _from_base(editor: Editor, order: Order | None, block: Node) -> Node:
    """Pick the rows of ``order`` from ``block``, whose first dimension is the base rows."""
    if order is None:
        return block
    rest = shape(block)[1:]
    block = editor.reshape(_from_base(editor, order.parent, block), (*order.grid, *rest))
    if order.picks:
        block = editor.call(aten.index.Tensor, block, [order.picks])
    elif order.axes:
        others = range(len(order.axes), len(order.axes) + len(rest))
        block = editor.permute(block, [*order.axes, *others])
    else:
        block = editor.call(aten.slice.Tensor, block, *order.slice_arguments())
    return editor.reshape(block, (math.prod(order.result), *rest))

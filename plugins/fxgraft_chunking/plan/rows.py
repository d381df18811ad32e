"""Where a value keeps its rows, and which rows of the logits they are.

The loop runs over the rows of the first large matmul: the base rows. A value may spread them over
several dimensions (``[B, T, V]``), hold only some (``z[:, :-1]``), or hold them in another order.
Inside the loop all of these are one block of ``n`` base rows. Rows that a value does not hold are
computed anyway, and masked wherever they could reach a result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fxgraft.inductor.fakes import same_size
from fxgraft.inductor.sizes import size_key
from fxgraft_chunking.editor import Editor, inverse
from fxgraft_chunking.nodes import aten, count, hint, shape


def _keys(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(size_key(size) for size in sizes)


@dataclass(frozen=True)
class Order:
    """The rows of ``parent`` (None for the base rows) as a grid, sliced or permuted."""

    parent: Order | None
    grid: tuple[Any, ...] = field(compare=False)
    result: tuple[Any, ...] = field(compare=False)
    key: tuple[Any, ...]
    cut: tuple[int, Any, Any] | None = field(default=None, compare=False)
    """Axis, start and step of a slice."""
    axes: tuple[int, ...] = ()
    """A permutation."""

    def slice_arguments(self) -> tuple[Any, ...]:
        assert self.cut is not None
        axis, start, step = self.cut
        return axis, start, start + (self.result[axis] - 1) * step + 1, step


def sliced(
    parent: Order | None, grid: Sequence[Any], axis: int, start: Any, step: Any, length: Any
) -> Order | None:
    if same_size([length], [grid[axis]]):
        return parent
    result = (*grid[:axis], length, *grid[axis + 1 :])
    key = (_keys(grid), _keys(result), _keys((axis, start, step)))
    return Order(parent, tuple(grid), result, key, cut=(axis, start, step))


def permuted(parent: Order | None, grid: Sequence[Any], axes: Sequence[int]) -> Order | None:
    if parent is not None and parent.axes and same_size(parent.result, grid):
        grid, axes = parent.grid, [parent.axes[axis] for axis in axes]
        parent = parent.parent
    if list(axes) == sorted(axes):
        return parent
    result = tuple(grid[axis] for axis in axes)
    return Order(parent, tuple(grid), result, _keys(grid), axes=tuple(axes))


def is_partial(order: Order | None) -> bool:
    """Whether some base rows are missing."""
    return order is not None and (order.cut is not None or is_partial(order.parent))


@dataclass(frozen=True)
class Layout:
    dims: tuple[int, ...]
    """The dimensions that hold rows, ascending. None has size 1."""
    order: Order | None = None
    inner: int = 1
    """Entries for each row in the last of them, as after ``z.view(-1)``."""

    def grid(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """The number of rows along each of ``dims``."""
        *outer, last = (sizes[dim] for dim in self.dims)
        return (*outer, last if self.inner == 1 else last // self.inner)

    def width(self, sizes: Sequence[Any]) -> Any:
        """Elements in one row."""
        return self.inner * math.prod(s for d, s in enumerate(sizes) if d not in self.dims)

    def reshaped(self, old: Sequence[Any], new: Sequence[Any]) -> Layout | None:
        """The layout after a reshape, or None if that mixes rows with other dimensions."""
        dims: list[int] = []
        inner = 1
        for before, after in _groups(old, new) or ():
            held = [dim for dim in before if dim in self.dims]
            if not held:
                continue
            is_last = held[-1] == self.dims[-1]
            if held != before[: len(held)] or (held != before and not is_last):
                return None
            rows = math.prod(old[dim] for dim in held)
            if is_last and self.inner != 1:
                rows = rows // self.inner
            taken = next(n for n in range(1, len(after) + 1) if _holds(new, after[:n], rows))
            total = math.prod(new[dim] for dim in after[:taken])
            inner = hint(total) // hint(rows)
            if not same_size([total], [rows * inner]) or hint(new[after[taken - 1]]) % inner:
                return None
            dims += after[:taken]
        return Layout(tuple(dims), self.order, inner) if dims else None


def _holds(sizes: Sequence[Any], dims: Sequence[int], rows: Any) -> bool:
    return count(sizes[dim] for dim in dims) >= hint(rows)


def _groups(old: Sequence[Any], new: Sequence[Any]) -> list[tuple[list[int], list[int]]] | None:
    """Pairs of the shortest runs of dimensions that hold the same elements in both shapes."""
    left, right = ([d for d, s in enumerate(sizes) if hint(s) != 1] for sizes in (old, new))
    groups = []
    while left and right:
        before, after = [left.pop(0)], [right.pop(0)]
        while not same_size(
            [a := math.prod(old[d] for d in before)], [b := math.prod(new[d] for d in after)]
        ):
            run, rest = (before, left) if hint(a) <= hint(b) and left else (after, right)
            if not rest:
                return None
            run.append(rest.pop(0))
        groups.append((before, after))
    return None if left or right else groups


def to_base(editor: Editor, order: Order | None, per_row: Node) -> Node:
    """Spread one entry for each row of ``order`` over the base rows, with 0 for those missing."""
    while order is not None:
        per_row = editor.reshape(per_row, order.result)
        if order.cut is None:
            per_row = editor.permute(per_row, inverse(order.axes))
        else:
            zeros = editor.full(order.grid, 0, like=per_row)
            per_row = editor.call(
                aten.slice_scatter.default, zeros, per_row, *order.slice_arguments()
            )
        order = order.parent
    return editor.reshape(per_row, [math.prod(shape(per_row))])


def from_base(editor: Editor, order: Order | None, block: Node) -> Node:
    """Pick the rows of ``order`` from ``block``, whose first dimension is the base rows."""
    if order is None:
        return block
    rest = shape(block)[1:]
    block = editor.reshape(from_base(editor, order.parent, block), (*order.grid, *rest))
    if order.cut is None:
        others = range(len(order.axes), len(order.axes) + len(rest))
        block = editor.permute(block, [*order.axes, *others])
    else:
        block = editor.call(aten.slice.Tensor, block, *order.slice_arguments())
    return editor.reshape(block, (math.prod(order.result), *rest))

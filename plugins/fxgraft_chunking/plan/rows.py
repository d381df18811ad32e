"""Where a value keeps its rows, and which rows of the logits they are.

A loop runs over the *base rows*: the rows of the large matmul. Each value in the loop has a
``Layout``, which says which of its dimensions hold rows, and an ``Order``, which says which base
rows those are. ``placement`` derives these node by node. Take a batch of 4 sequences of 16 tokens,
a vocabulary of 136, and a chunk of ``n`` rows::

    z = (h @ w.T).view(4, 16, 136)
    picked = z[:, :-1].gather(2, labels)    # labels is [4, 15, 1]
    total = picked.sum()

    value     shape         dims    order                    in the loop
    h @ w.T   [64, 136]     (0,)    None: all 64, in order   [n, 136]
    z         [4, 16, 136]  (0, 1)  None                     [1, n, 136]
    z[:, :-1] [4, 15, 136]  (0, 1)  [4, 16] cut to [4, 15]   [1, n, 136]
    picked    [4, 15, 1]    (0, 1)  the same                 [1, n, 1]
    total     []            no rows: a "sum" of the chunks   []

1. The view spreads the rows over two dimensions, a *grid* of ``[4, 16]``. A chunk is any run of
   base rows, and may span sequences. So inside the loop the last row dimension, the *holder*, has
   all ``n`` rows, and the other has size 1.
2. The slice changes only the order. Inside the loop it does nothing: the 4 rows that it drops are
   still computed, which keeps every block at ``n`` rows.
3. For ``gather``, ``propagate_chunk`` is asked once for each row dimension: "if dimension 0 of the
   input is split, what else is?", and then the same for dimension 1. Both answers say that
   ``labels`` is split alike, so it gets an ``Operand`` with the slice's order. ``labels`` has 60
   rows, so the loop is also given an index of 64, by which each base row finds its label. A
   dropped row gets label number 0, whose only job is to be valid.
4. ``sum`` reduces over the rows, so its partial results are added up. Its input's order lacks some
   base rows, so a mask sets those to 0 first. That is where the dropped rows vanish.

In the backward, ``slice_scatter(zeros, grad)`` returns to all 64 rows. Inside the loop it is
``where(mask, grad, zeros)``, which gives the dropped rows a gradient of exactly 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fxgraft.graph import guess_size, same_size, shape, size_key

PICKS = "chunking_picks"
"""In ``meta``, marks a list of distinct rows."""


def _keys(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(size_key(size) for size in sizes)


@dataclass(frozen=True)
class Order:
    """The rows of ``parent`` (None for the base rows) as a grid, sliced, permuted or picked."""

    parent: Order | None
    grid: tuple[Any, ...] = field(compare=False)
    result: tuple[Any, ...] = field(compare=False)
    """The grid after the slice or the permutation."""
    key: tuple[Any, ...]
    """Stands in for the sizes in comparisons, which on symbolic sizes would add guards."""
    cut: tuple[int, Any, Any] | None = field(default=None, compare=False)
    """Axis, start and step of a slice."""
    axes: tuple[int, ...] = ()
    """A permutation."""
    picks: Node | None = None
    """A list of the rows that remain."""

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


def picked(parent: Order | None, count: Any, picks: Node) -> Order:
    return Order(parent, (count,), shape(picks), _keys([count]), picks=picks)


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
    return order is not None and (not order.axes or is_partial(order.parent))


@dataclass(frozen=True)
class Layout:
    dims: tuple[int, ...]
    """The dimensions that hold rows, ascending. None has size 1."""
    order: Order | None = None
    inner: int = 1
    """How many entries of the last of ``dims`` make one row: 136 after ``z.view(-1)``."""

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
            inner = guess_size(total) // guess_size(rows)
            if not same_size([total], [rows * inner]) or guess_size(new[after[taken - 1]]) % inner:
                return None
            dims += after[:taken]
        return Layout(tuple(dims), self.order, inner) if dims else None


def _holds(sizes: Sequence[Any], dims: Sequence[int], rows: Any) -> bool:
    """Whether these dimensions have room for that many rows."""
    return guess_size(math.prod(sizes[dim] for dim in dims)) >= guess_size(rows)


def _groups(old: Sequence[Any], new: Sequence[Any]) -> list[tuple[list[int], list[int]]] | None:
    """Pairs of the shortest runs of dimensions that hold the same elements in both shapes."""
    left, right = ([d for d, s in enumerate(sizes) if guess_size(s) != 1] for sizes in (old, new))
    groups = []
    while left and right:
        before, after = [left.pop(0)], [right.pop(0)]
        while not same_size(
            [a := math.prod(old[d] for d in before)], [b := math.prod(new[d] for d in after)]
        ):
            run, rest = (
                (before, left) if guess_size(a) <= guess_size(b) and left else (after, right)
            )
            if not rest:
                return None
            run.append(rest.pop(0))
        groups.append((before, after))
    return None if left or right else groups

"""Canonical forms of the ops that work across the rows, such as a softmax down the columns.

Each becomes pointwise ops and reductions that a loop can join, in as few passes as possible.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from fxgraft.graph import (
    Editor,
    arguments,
    closure,
    is_pointwise,
    is_tensor,
    packet,
    same_size,
    shape,
    value,
)
from fxgraft_chunking.plan.rows import Layout
from fxgraft_chunking.rules.chunk_rules import reduced_dims
from fxgraft_chunking.rules.families import aten
from fxgraft_chunking.runtime import ops

_LOW_BITS = (1 << 31) - 1


def _positions(editor: Editor, table: Node, dim: int) -> Node:
    """The index along ``dim`` of each element, in a shape that broadcasts."""
    sizes = [size if other == dim else 1 for other, size in enumerate(shape(table))]
    return editor.reshape(editor.arange(shape(table)[dim], value(table).device), sizes)


def _scalar(editor: Editor, number: Any, like: Node) -> Node:
    options = {"dtype": value(like).dtype, "device": value(like).device}
    return editor.call(aten.scalar_tensor.default, number, **options)


def _picks_one(node: Node, layout: Layout | None) -> int | None:
    """The dimension of rows, if a gather or a scatter takes one entry along it."""
    named = arguments(node)
    table = shape(named["self"])
    dim = named["dim"] % len(table)
    expected = [1 if other == dim else size for other, size in enumerate(table)]
    operands = [named[name] for name in ("index", "src") if is_tensor(named.get(name))]
    fits = all(same_size(shape(operand), expected) for operand in operands)
    return dim if fits and layout is not None and layout.dims == (dim,) else None


def gather(editor: Editor, node: Node, layout: Layout | None) -> Node | None:
    """It picks before it subtracts a softmax's totals, and so needs no pass of its own."""
    if (dim := _picks_one(node, layout)) is None or value(node).dtype == torch.bool:
        return None
    table, _, index = node.args[:3]
    assert isinstance(table, Node)
    # A gather of the positions raises on an index that is out of range, as the original does.
    positions = _positions(editor, table, dim)
    everywhere = editor.call(aten.expand.default, positions, list(shape(table)))
    checked = editor.call(aten.gather.default, everywhere, dim, index)
    hit = editor.call(aten.eq.Tensor, positions, checked)

    def is_whole(source: Node) -> bool:
        return is_tensor(source) and same_size(shape(source), shape(table))

    def is_flat(source: Node) -> bool:
        sizes, from_right = shape(source) if is_tensor(source) else (), dim - len(shape(table))
        return len(sizes) < -from_right or same_size([sizes[from_right]], [1])

    def pick(source: Node) -> Node:
        varying = [n for n in source.all_input_nodes if not is_flat(n)]
        if is_pointwise(source) and len(varying) == 1 and is_whole(varying[0]):
            picked = {varying[0]: pick(varying[0])}
            args, kwargs = map_arg((source.args, source.kwargs), lambda n: picked.get(n, n))
            return editor.call(source.target, *args, **kwargs)
        alone = editor.call(aten.where.self, hit, source, _scalar(editor, 0, source))
        return editor.cast(
            editor.call(aten.sum.dim_IntList, alone, [dim], True), value(source).dtype
        )

    return pick(table)


def scatter(editor: Editor, node: Node, layout: Layout | None) -> Node | None:
    if len(node.args) != 4 or node.kwargs or (dim := _picks_one(node, layout)) is None:
        return None
    args: Any = node.args
    table, _, index, entry = args
    entry = entry if is_tensor(entry) else _scalar(editor, entry, table)
    if packet(node) is aten.scatter_add:
        entry = editor.call(aten.add.Tensor, table, entry)
    hit = editor.call(aten.eq.Tensor, _positions(editor, table, dim), index)
    return editor.call(aten.where.self, hit, entry, table)


def sum_of_exponentials(editor: Editor, node: Node, layout: Layout | None) -> Node | None:
    """``sum(exp(z - shift))``, where the shift comes from the maximum of ``z`` over the rows.

    A running maximum and a running sum give both in one pass.
    """
    exp: Any = node.args[0]
    if packet(exp) is not aten.exp or packet(exp.args[0]) is not aten.sub or exp.args[0].kwargs:
        return None
    scores, shift = exp.args[0].args
    dims = reduced_dims(node)
    if layout is None or not set(layout.dims) <= set(dims) or layout.inner != 1:
        return None
    kept = [1 if dim in dims else size for dim, size in enumerate(shape(exp))]
    if not (is_tensor(scores) and is_tensor(shift) and same_size(shape(shift), kept)):
        return None
    small = closure([shift], lambda n: () if packet(n) is aten.amax else n.all_input_nodes)
    is_maximum = any(packet(n) is aten.amax and n.args[0] is scores for n in small)
    if not is_maximum or {value(n).dtype for n in (scores, shift, exp)} != {value(node).dtype}:
        return None
    both = editor.call(ops.max_and_sum, scores, dims)
    largest, total = (editor.call(aten.select.int, both, 0, index) for index in (0, 1))
    factor = editor.call(aten.exp.default, editor.call(aten.sub.Tensor, largest, shift))
    return editor.reshape(editor.call(aten.mul.Tensor, total, factor), shape(node))


def extreme_with_index(editor: Editor, node: Node, layout: Layout | None) -> Any:
    """The maximum of one integer, with the value above the index, finds both in one pass."""
    named = arguments(node)
    table = named["self"]
    if layout is None or not isinstance(named.get("dim"), int):
        return None
    dim, dtype = named["dim"] % len(shape(table)), value(table).dtype
    if (
        layout.dims != (dim,)
        or layout.inner != 1
        or not dtype.is_floating_point
        or dtype.itemsize > 4
    ):
        return None
    call: Callable[..., Node] = editor.call
    is_max = packet(node) in (aten.max, aten.argmax)
    scores = editor.cast(table if is_max else call(aten.neg.default, table), torch.float32)
    # The bits of a float, less its sign, grow with its size. NaN wins, as it does in eager.
    size = call(aten.view.dtype, call(aten.abs.default, scores), torch.int32)
    size = call(aten.clamp_max.default, editor.cast(size, torch.int64), 0x7F800001)
    order = call(
        aten.where.self, call(aten.lt.Scalar, scores, 0), call(aten.neg.default, size), size
    )
    earliness = call(
        aten.add.Tensor, call(aten.neg.default, _positions(editor, table, dim)), _LOW_BITS
    )
    key = call(aten.add.Tensor, call(aten.mul.Tensor, order, _LOW_BITS + 1), earliness)
    best = call(aten.amax.default, key, [dim], named["keepdim"])
    index = call(aten.bitwise_and.Scalar, call(aten.bitwise_not.default, best), _LOW_BITS)
    if is_tensor(node):
        return index
    extreme = call((aten.amax if is_max else aten.amin).default, table, [dim], named["keepdim"])
    return {u: (extreme, index)[u.args[1]] for u in node.users if u.target is operator.getitem}  # type: ignore[index]


def masked_assignment(editor: Editor, node: Node, layout: Layout | None) -> Node | None:
    """``z[mask] = number`` works element by element."""
    named = arguments(node)
    table, entry = named["self"], named["values"]
    *before, mask = named["indices"]
    if mask is None or any(before) or value(mask).dtype != torch.bool:
        return None
    after = len(shape(table)) - len(before) - len(shape(mask))
    if len(shape(entry)) > after and not same_size([value(entry).numel()], [1]):
        return None
    if len(shape(entry)) > after:
        entry = editor.reshape(entry, [])
    if value(mask).device != value(table).device:
        return None
    if value(entry).device != value(table).device:
        entry = editor.call(torch.ops.prims.device_put.default, entry, value(table).device)
    if named["accumulate"]:
        entry = editor.call(aten.add.Tensor, table, entry)
    return editor.call(
        aten.where.self, editor.reshape(mask, [*shape(mask), *[1] * after]), entry, table
    )


def diagonal(editor: Editor, node: Node, layout: Layout | None) -> Node | None:
    """The diagonal of a matrix is one column of each row, for ``gather`` and ``scatter``."""
    named = arguments(node)
    table, offset, entries = named["self"], named["offset"], named.get("src")
    if len(shape(table)) != 2 or not isinstance(offset, int):
        return None
    offset = -offset if named["dim1"] % 2 else offset
    length, first = shape(entries or node)[0], max(-offset, 0)
    rows = table
    if not same_size([length], shape(table)[:1]):
        rows = editor.call(aten.slice.Tensor, table, 0, first, first + length)
    columns = editor.call(
        aten.add.Tensor, editor.arange(length, value(table).device), max(offset, 0)
    )
    columns = editor.reshape(columns, [length, 1])
    if entries is None:
        return editor.call(aten.squeeze.dim, editor.call(aten.gather.default, rows, 1, columns), 1)
    entries = editor.call(aten.unsqueeze.default, entries, 1)
    changed = editor.call(aten.scatter.src, rows, 1, columns, entries)
    if rows is table:
        return changed
    return editor.call(aten.slice_scatter.default, table, changed, 0, first, first + length)

"""Rewrites the ops of a loss into the canonical form that ``placement`` understands.

In that form only reshape, slice and slice_scatter move rows, a reduction is either within the rows
or across them, and picking one column for each row is a ``gather``.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph import (
    Editor,
    arguments,
    guess_size,
    is_pointwise,
    numel,
    packet,
    same_size,
    shape,
    size_hint,
    size_key,
    tensors,
    value,
)
from fxgraft_chunking.plan import across
from fxgraft_chunking.plan.rows import Layout
from fxgraft_chunking.rules.chunk_rules import reduced_dims
from fxgraft_chunking.rules.families import CASTS, RESHAPES, aten, prims


def canonicalise(
    editor: Editor, node: Node, layout: Layout | None = None, rows: Sequence[Any] = ()
) -> dict[Node, Node]:
    """Add the canonical form of ``node``, and return the nodes that it should replace, with what.

    Those are ``node`` itself or all of its users, and none if it is canonical already.
    ``layout`` is that of the node's first large input, or of its result. ``rows`` are the numbers
    of base rows and of picked rows.
    """
    rules = [rule for rule, ops in _RULES if packet(node) in ops]
    for rule in rules if rules and not has_data_dependent_size(node, rows) else ():
        with editor.before(node):
            if new := rule(editor, node, layout):
                return {node: new} if isinstance(new, Node) else new
    return {}


def has_data_dependent_size(node: Node, rows: Sequence[Any]) -> bool:
    """Whether data decides a size or an index of the node, other than the numbers of ``rows``.

    Layouts need the example values of those.
    """
    sizes = [size for tensor in tensors(node) for size in tensor.shape]
    if not is_pointwise(node):
        sizes += [value(n) for n in node.all_input_nodes if isinstance(value(n), torch.SymInt)]
    return any(
        size_hint(size) is None and size_key(size) not in map(size_key, rows) for size in sizes
    )


def _bmm(editor: Editor, node: Node, layout: Layout | None) -> Node | None:
    """A batch of one, or one matrix repeated over the batch, is a plain matmul."""
    left: Any = node.args[0]
    right: Any = node.args[1]
    batch, rows, depth = shape(left)
    if same_size([batch], [1]):
        right = editor.call(aten.squeeze.dim, right, 0)
        left = editor.call(aten.squeeze.dim, left, 0)
    elif same_size([value(right).stride(0)], [0]):
        right = editor.call(aten.select.int, right, 0, 0)
        left = editor.reshape(left, [batch * rows, depth])
    else:
        return None
    return editor.reshape(editor.call(aten.mm.default, left, right), shape(node))


def _slice(editor: Editor, source: Node, dim: int, start: Any, length: Any) -> Node:
    return editor.call(aten.slice.Tensor, source, dim, start, start + length)


def _position(source: Node, dim: int, index: Any) -> Any:
    return value(index) + shape(source)[dim] if guess_size(value(index)) < 0 else value(index)


def _select(editor: Editor, node: Node, layout: Layout | None) -> Node:
    source, dim, index = arguments(node).values()
    row = _slice(editor, source, dim, _position(source, dim, index), 1)
    return editor.call(aten.squeeze.dim, row, dim)


def _select_scatter(editor: Editor, node: Node, layout: Layout | None) -> Node:
    base, source, dim, index = arguments(node).values()
    start = _position(base, dim, index)
    row = editor.call(aten.unsqueeze.default, source, dim)
    return editor.call(aten.slice_scatter.default, base, row, dim, start, start + 1)


def _split(editor: Editor, node: Node, layout: Layout | None) -> dict[Node, Node] | None:
    if not all(user.target is operator.getitem for user in node.users):
        return None
    named, parts = arguments(node), {}
    source, dim = named["self"], named["dim"]
    for user in node.users:
        index: Any = user.args[1]
        if packet(node) is aten.unbind:
            parts[user] = editor.call(aten.squeeze.dim, _slice(editor, source, dim, index, 1), dim)
        else:
            start = sum(part.shape[dim] for part in value(node)[:index])
            parts[user] = _slice(editor, source, dim, start, shape(user)[dim])
    return parts


def _cat(editor: Editor, node: Node, layout: Layout | None) -> Node | dict[Node, Node] | None:
    named = arguments(node)
    parts, dim = named["tensors"], named["dim"] % len(shape(node))
    stacked = [*shape(parts[0])[:dim], len(parts), *shape(parts[0])[dim:]]
    view = next(iter(node.users))
    is_stack = len(node.users) == 1 and packet(view) in RESHAPES and same_size(shape(view), stacked)
    if is_stack and all(same_size(shape(part), shape(parts[0])) for part in parts):
        # torch lowers a stack to a cat along the rows and a view. As a stack, it moves no row.
        layers = [editor.call(aten.unsqueeze.default, part, dim) for part in parts]
        return {view: editor.call(aten.cat.default, layers, dim)}
    thin = any(guess_size(shape(part)[dim]) == 1 for part in parts if numel(part))
    if layout is None or not (dim in layout.dims or thin):
        return None
    result, start = editor.full(shape(node), 0, like=node), 0
    for part in (part for part in parts if numel(part)):
        end = start + shape(part)[dim]
        part = editor.cast(part, value(node).dtype)
        result, start = editor.call(aten.slice_scatter.default, result, part, dim, start, end), end
    return result


def _reduce(editor: Editor, node: Node, layout: Layout | None) -> Node | None:
    """Reduce each row first, then across rows; and take a mean across rows as a sum."""
    source = node.all_input_nodes[0]
    if layout is None or isinstance(value(node), (tuple, list)) or len(node.all_input_nodes) > 1:
        return None
    reduced = reduced_dims(node)
    across = [dim for dim in reduced if dim in layout.dims]
    within = [dim for dim in reduced if dim not in across and guess_size(shape(source)[dim]) != 1]
    if not across or (not within and packet(node) in (aten.sum, aten.amax, aten.amin)):
        return None
    dtype = value(node).dtype
    extreme = {aten.max: aten.amax, aten.min: aten.amin}.get(packet(node), packet(node))
    op, options = extreme.default, {}
    if packet(node) in (aten.sum, aten.mean):
        exact = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        op, options = aten.sum.dim_IntList, {"dtype": exact}
    result = editor.call(op, source, within, True, **options) if within else source
    result = editor.call(op, result, across, True, **options)
    if packet(node) is aten.mean:
        result = editor.call(aten.div.Tensor, result, math.prod(shape(source)[d] for d in reduced))
    return editor.reshape(editor.cast(result, dtype), shape(node))


def _column_per_row(editor: Editor, table: Node, indices: list[Any]) -> Node | None:
    """For ``table[arange(B)[:, None], arange(T), y]``, the index that ``gather`` would take."""
    *rows, width = shape(table)
    if len(indices) != len(rows) + 1 or not rows or None in indices:
        return None
    for axis, (index, size) in enumerate(zip(indices, rows)):
        padded = (*[1] * (len(rows) - len(shape(index))), *shape(index))
        expected = [size if other == axis else 1 for other in range(len(rows))]
        if not (same_size(padded, expected) and _is_arange(index)):
            return None
    columns = indices[-1]
    if not same_size(shape(columns), rows) or value(columns).dtype != torch.int64:
        return None
    if value(columns).device != value(table).device:  # indexing takes CPU indices; gather does not
        columns = editor.call(prims.device_put.default, columns, value(table).device)
    wrapped = editor.call(aten.add.Tensor, columns, width)  # gather takes no negative index
    columns = editor.call(
        aten.where.self, editor.call(aten.lt.Scalar, columns, 0), wrapped, columns
    )
    return editor.call(aten.unsqueeze.default, columns, -1)


def _is_arange(node: Any) -> bool:
    while True:
        is_identity = (packet(node), *node.args[1:]) in ((aten.mul, 1), (aten.add, 0))
        keeps_value = packet(node) in CASTS and value(node).dtype in (torch.int32, torch.int64)
        is_identity |= packet(node) is aten.slice and same_size(shape(node), shape(node.args[0]))
        if not (is_identity or keeps_value or packet(node) in (*RESHAPES, aten.alias)):
            break
        node = node.args[0]
    return packet(node) is prims.iota and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)


def _index(editor: Editor, node: Node, layout: Layout | None) -> Node | None:
    named = arguments(node)
    columns = _column_per_row(editor, named["self"], named["indices"])
    if columns is None:
        return None
    if "values" not in named:
        picked = editor.call(aten.gather.default, named["self"], -1, columns)
        return editor.call(aten.squeeze.dim, picked, -1)
    values = editor.call(aten.expand.default, named["values"], list(shape(columns)[:-1]))
    op = aten.scatter_add.default if named["accumulate"] else aten.scatter.src
    values = editor.call(aten.unsqueeze.default, values, -1)
    return editor.call(op, named["self"], -1, columns, values)


_PUTS = (aten.index_put, aten._unsafe_index_put)
_RULES: list[tuple[Any, tuple[Any, ...]]] = [
    (_bmm, (aten.bmm,)),
    (_select, (aten.select,)),
    (_select_scatter, (aten.select_scatter,)),
    (_cat, (aten.cat,)),
    (_split, (aten.split, aten.split_with_sizes, aten.unbind)),
    (across.sum_of_exponentials, (aten.sum,)),
    (across.extreme_with_index, (aten.max, aten.min, aten.argmax, aten.argmin)),
    (_reduce, (aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min)),
    (_index, (aten.index, *_PUTS)),
    (across.masked_assignment, _PUTS),
    (across.gather, (aten.gather,)),
    (across.scatter, (aten.scatter, aten.scatter_add)),
    (across.diagonal, (aten.diagonal, aten.diagonal_scatter)),
]

"""Moves a slice of the rows ahead of their matmul, as in ``(h @ w.T)[:, -1]``.

The other rows are then never computed. The backward spreads the slice's gradient among rows of
zeros, and its matmuls leave those out too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from fxgraft.graph import (
    Editor,
    is_backward,
    is_tensor,
    numel,
    packet,
    reads_only_sizes,
    same_size,
    shape,
    size_hint,
    value,
    views_of,
)
from fxgraft_chunking.rules.families import CASTS, RESHAPES, aten
from fxgraft_chunking.rules.scale_rules import is_zero

_SLICE_OF = {aten.select_scatter: aten.select.int, aten.slice_scatter: aten.slice.Tensor}


def is_read_in_part(matmul: Node) -> bool:
    """Whether the graph reads only one slice of its result, of at most half the rows."""
    is_plain = packet(matmul) is not aten.bmm and all(len(shape(b)) == 1 for b in matmul.args[:-2])  # type: ignore[arg-type]
    return is_plain and bool(_chain(matmul, _only_user))


def slice_before_matmul(matmul: Node) -> Node:
    """For one that ``is_read_in_part``. Returns the new matmul."""
    args: Any = matmul.args
    (*bias, hidden, weight), chain = args, _chain(matmul, _only_user)
    editor = Editor(matmul.graph)
    with editor.before(chain[-1], like=matmul):
        hidden = editor.call(aten.index.Tensor, hidden, [_picked_rows(editor, matmul, chain)])
        result = product = editor.call(matmul.target, *bias, hidden, weight, **matmul.kwargs)
        for cast in (node for node in chain if packet(node) in CASTS):
            result = editor.cast(result, value(cast).dtype)
        # Inductor would give an output that is no view the slice's old strides, gaps and all.
        result = editor.reshape(result, [1, *shape(chain[-1])])
        chain[-1].replace_all_uses_with(editor.call(aten.squeeze.dim, result, 0))
    for node in filter(is_tensor, matmul.graph.nodes):
        is_gradient = is_backward(node) and same_size(shape(node), shape(matmul))
        if is_gradient and (spread := _chain(node, _spread_from)):
            _slice_gradient(editor, node, spread)
    matmul.graph.eliminate_dead_code()
    return product


def _only_user(node: Node) -> Node | None:
    users = [user for user in node.users if not reads_only_sizes(user)]
    moves = (*RESHAPES, *CASTS, aten.slice, aten.select)
    return users[0] if len(users) == 1 and packet(users[0]) in moves else None


def _spread_from(node: Node) -> Any:
    if packet(node) in _SLICE_OF:
        return node.args[1] if is_zero(node.args[0]) else None
    return node.args[0] if packet(node) in (*RESHAPES, *CASTS) else None


def _chain(matrix: Node, step: Callable[[Node], Node | None]) -> list[Node]:
    """The values that lead from ``matrix`` to a slice of half its rows or fewer, if any do."""
    chain, node = [], matrix
    while (part := step(node)) and _keeps_rows_whole(node, part):
        chain.append(node := part)
    while chain and numel(chain[-1]) == numel([matrix, *chain][-2]):
        chain.pop()
    return chain if chain and 2 * numel(chain[-1]) <= numel(matrix) else []


def _keeps_rows_whole(whole: Node, part: Node) -> bool:
    _, (dim, *bounds) = _slicing(whole, part) or (None, [None])
    sizes = [*shape(part), *map(value, bounds)]
    if aten.view.dtype in (whole.target, part.target):
        return False
    if any(size is not None and size_hint(size) is None for size in sizes):
        return False
    is_last = dim in (-1, len(shape(whole)) - 1) and not same_size(shape(part), shape(whole))
    return not is_last and same_size(shape(part)[-1:], shape(whole)[-1:])


def _slicing(whole: Node, part: Node) -> tuple[Any, Sequence[Any]] | None:
    """The op and the arguments that take ``part`` from ``whole``. The first is the dimension."""
    if packet(whole) in _SLICE_OF and whole.args[1] is part:
        return _SLICE_OF[packet(whole)], whole.args[2:] or [0]
    if packet(part) in (aten.slice, aten.select) and part.args[0] is whole:
        return part.target, part.args[1:] or [0]
    return None


def _picked_rows(editor: Editor, matrix: Node, chain: Sequence[Node]) -> Node:
    """The indices of the rows of ``matrix`` that the end of the chain holds."""
    rows = editor.arange(shape(matrix)[0], value(matrix).device)
    for whole, part in zip([matrix, *chain], chain):
        if how := _slicing(whole, part):
            rows = editor.call(how[0], editor.reshape(rows, [*shape(whole)[:-1], 1]), *how[1])
    return editor.reshape(rows, [value(rows).numel()])


def _slice_gradient(editor: Editor, gradient: Node, chain: Sequence[Node]) -> None:
    for view in views_of(gradient):
        is_transposed = view.target is aten.permute.default and view.args == (gradient, [1, 0])
        for user in [u for u in view.users if u.target is aten.mm.default]:
            if not (view is gradient or is_transposed) or user.args[0] is user.args[1]:
                continue
            with editor.before(user):
                rows = _picked_rows(editor, gradient, chain)
                operands: Any = user.args
                left, right = operands
                if (left is view) == is_transposed:  # it sums over the rows
                    left = editor.call(aten.index.Tensor, editor.permute(left, [1, 0]), [rows])
                    right = editor.call(aten.index.Tensor, right, [rows])
                    new = editor.call(aten.mm.default, editor.permute(left, [1, 0]), right)
                elif left is view:
                    left = editor.call(aten.index.Tensor, left, [rows])
                    new = editor.call(aten.mm.default, left, right)
                    zeros = editor.full(shape(user), 0, like=user)
                    new = editor.call(aten.index_put.default, zeros, [rows], new)
                else:
                    continue
            editor.replace(user, new)

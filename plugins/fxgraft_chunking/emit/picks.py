"""Turns a boolean mask on the rows of a wide value, as in ``z[live]``, into a list of rows.

A loop can follow such a list as it follows a slice. The list is made before the loop, and so
gives the loop's neighbours the size that they used to learn from the wide value.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph import Editor, is_backward, learns_a_size, packet, same_size, shape, value
from fxgraft_chunking.plan.excerpt import wide_values
from fxgraft_chunking.plan.rows import PICKS
from fxgraft_chunking.rules.families import aten

_PUTS = (aten.index_put, aten._unsafe_index_put)
_TAKEN_OVER = ("unbacked_bindings", "stack_trace", "partitioner_tag")


def list_masked_rows(seed: Node) -> bool:
    """Returns whether it changed the graph."""
    editor, is_changed = Editor(seed.graph), False
    readers = {user: None for node in wide_values(seed) for user in node.users}
    for node in sorted(readers):
        mask = _row_mask(node) if packet(node) is aten.index and not is_backward(node) else None
        if mask is None or not learns_a_size(node):
            continue
        count = math.prod(shape(mask))
        with editor.before(node):
            positions = editor.reshape(editor.arange(count, value(mask).device), shape(mask))
            rows = seed.graph.call_function(aten.index.Tensor, (positions, [mask]))
        # It takes over the symbol for the number of rows. Evaluating it would make a new one.
        rows.meta = {key: node.meta[key] for key in _TAKEN_OVER if key in node.meta}
        rows.meta |= {PICKS: True, "val": value(positions).new_empty(shape(node)[:1])}
        is_changed = True
        for user in [u for u in node.users if (packet(u), *u.args[1:]) == (aten.sym_size, 0)]:
            user.replace_input_with(node, rows)
        for old in (node, *(u for u in mask.users if packet(u) in _PUTS and _row_mask(u) is mask)):
            args: Any = old.args
            if old is not node and not same_size(shape(args[2]), value(node).shape):
                continue
            with editor.before(old):
                table = editor.reshape(args[0], [count, *shape(args[0])[len(shape(mask)) :]])
                new = editor.call(old.target, table, [rows], *args[2:], **old.kwargs)
                editor.replace(old, editor.reshape(new, shape(old)))
    if is_changed:
        seed.graph.eliminate_dead_code()
    return is_changed


def _row_mask(node: Node) -> Node | None:
    args: Any = node.args
    table, (mask, *others) = args[:2]
    if others or mask is None or value(mask).dtype != torch.bool:
        return None
    is_near = value(mask).device == value(table).device
    return mask if is_near and len(shape(mask)) < len(shape(table)) else None

"""A second write to a tensor, from other places in it. It has no public report.

In ``queue[i] = row; queue.copy_(queue.roll(1, 0))``, Inductor no longer knows the tensor by the
name that it reads. So it fuses the roll with the write, and reads rows that it has just written.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import is_view, numel, updated_inputs, views_of
from fxgraft.inductor.fences import insert_fences, materialize
from fxgraft.inductor.nodes import is_fusible
from fxgraft_shields.in_place import (
    VIEW_WRITES,
    Path,
    aten,
    calls_of,
    earlier_values,
    overwritten_by,
    owner,
    path_written,
)
from fxgraft_shields.inlining import inlined_readers


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    fenced = []
    for write, version, path in _second_writes(graph):
        source: Any = write.args[1]
        readers = inlined_readers(version, before=write, place=path)
        # Only kernels of one size fuse. A copy that another shield has stored is one of them.
        moved = [node for node, in_place in readers.items() if not in_place and node is not version]
        if any(numel(node) == numel(source) and _is_computed(node, version) for node in moved):
            for node in readers:
                if owner(node) is not version and any(user >= write for user in node.users):
                    materialize(node)
            fenced.append(write)
            ctx.remark("applied", "read a tensor whole before it is written again", source)
    if fenced:
        insert_fences(graph, fenced)


def _second_writes(graph: Graph) -> Iterator[tuple[Node, Node, Path]]:
    """Each write, the result of an earlier one that it overwrites, and the place that it writes."""
    for node, write in updated_inputs(graph).items():
        if write is not None and write.target is aten.copy_.default:
            yield from ((write, old, ()) for old in earlier_values(node, write) if _is_written(old))
    for write in calls_of(graph, VIEW_WRITES):
        if _is_written(version := owner(write.all_input_nodes[0])):
            yield write, version, path_written(write)


def _is_written(node: Node) -> bool:
    """Inductor writes a slice in place only if something needs the result in memory."""
    if node.target not in (aten.slice_scatter.default, aten.select_scatter.default):
        return overwritten_by(node) is not None
    return not all(is_fusible(user) for view in views_of(node) for user in view.users)


def _is_computed(node: Node, version: Node) -> bool:
    """Whether it is a generated kernel's result, or a view that one reads."""
    return owner(node) is not version or any(is_fusible(u) and not is_view(u) for u in node.users)

"""A write to a slice from a copy of another slice of the same tensor. It has no public report.

Inductor drops the copy in ``queue[1:] = queue[:-1].clone()``, and then reads rows that it has just
written.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Graph

import fxgraft
from fxgraft_shields.copies import stored
from fxgraft_shields.in_place import (
    VIEW_WRITES,
    calls_of,
    may_be_overwritten,
    owner,
    path_of,
    path_written,
)


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for node in calls_of(graph, VIEW_WRITES):
        args: Any = node.args
        target, source = args[:2]
        if owner(source) is not owner(target) or not may_be_overwritten(target):
            continue
        # ``x[0] += 1`` ends in a write of that row to itself.
        if path_of(source) != path_written(node):
            node.update_arg(1, stored(source, [owner(target)]))
            ctx.remark("applied", "a write to a slice reads a copy of the tensor", node)

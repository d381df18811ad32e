"""A result of a foreach op that is written to another of its operands. It has no public report.

After ``_foreach_add_([x, y], ...); y.copy_(x)``, Inductor sees that both tensors get a result of
that op. It runs the op in place and drops both writes, without asking which result each was to get.
"""

from __future__ import annotations

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import unpacked
from fxgraft_shields.copies import copy_of
from fxgraft_shields.in_place import aten, calls_of, overwritten_by, targets


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for write in calls_of(graph, (aten.copy_.default,)):
        target, source = write.args[:2]
        if not (isinstance(source, Node) and (call := unpacked(source))):
            continue
        if target in targets(call).values() and overwritten_by(source) is not target:
            write.update_arg(1, copy_of(source))
            ctx.remark("applied", "kept a write of one result of an op to another operand", source)

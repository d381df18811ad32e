"""A write to a tensor whose copy a collective is still sending. It has no public report.

Inductor drops the copy, and makes the write in place before the wait. A pass that moves waits later
brings the same about.
"""

from __future__ import annotations

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import awaited, collective_kind, is_tensor, operands, views_of, written
from fxgraft_shields.copies import stored
from fxgraft_shields.in_place import home, may_be_overwritten, owner, targets


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for wait in [node for node in graph.nodes if collective_kind(node) == "wait"]:
        start = awaited(wait)
        if start is None or written(start):
            continue
        for operand in filter(is_tensor, operands(start)):
            memory = {owner(operand), home(operand)}
            if any(may_be_overwritten(m) and _is_written_between(m, start, wait) for m in memory):
                start.replace_input_with(operand, stored(operand, memory))
                ctx.remark(
                    "applied", "a collective sends a copy of a tensor that is written", start
                )


def _is_written_between(memory: Node, start: Node, wait: Node) -> bool:
    return any(
        start < user < wait and (view in targets(user).values() or view in written(user))
        for view in views_of(memory)
        for user in view.users
    )

"""A value that is computed from a tensor before a custom op writes that. It has no public report.

Inductor puts off ``old = cache[rows]`` until ``old`` is used. Before a write it catches up on such
reads, but for a custom op it does so only after the call.
"""

from __future__ import annotations

from torch.fx import Graph, Node

import fxgraft
from fxgraft.inductor.fences import materialize
from fxgraft_shields.in_place import is_custom_write, may_be_overwritten, owner, targets
from fxgraft_shields.inlining import inlined_readers


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for call in list(filter(is_custom_write, graph.nodes)):
        changed = (target for target in targets(call).values() if isinstance(target, Node))
        for memory in dict.fromkeys(map(owner, filter(may_be_overwritten, changed))):
            for node in inlined_readers(memory, before=call):
                if owner(node) is not memory and any(user > call for user in node.users):
                    materialize(node)
                    ctx.remark("applied", "read a tensor before a custom op writes it", node)

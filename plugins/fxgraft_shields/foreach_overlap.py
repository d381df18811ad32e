"""A foreach op that updates its tensors from copies of each other. It has no public report.

Inductor drops the copies in ``torch._foreach_add_([x, y], [y.clone(), x.clone()])``, and updates
one tensor after the other. Values that it computes from them are read as late.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

import fxgraft
from fxgraft.inductor.fences import insert_fences
from fxgraft_shields.copies import stored
from fxgraft_shields.in_place import is_foreach, targets
from fxgraft_shields.inlining import inlined_readers


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for node in list(filter(is_foreach, graph.nodes)):
        updated = list(targets(node).values())
        if updated and _store_operands(node, updated):
            ctx.remark("applied", "a foreach op reads copies of the tensors that it writes", node)
            # A GPU runs all the updates as one kernel, into which Inductor would fuse the copies.
            insert_fences(graph, [node])


def _store_operands(node: Node, updated: list[Node]) -> bool:
    # For each value, the targets that it reads. None stands for an element in another place.
    reads: dict[Node, set[Node | None]] = defaultdict(set)
    for target in updated:
        for reader, in_place in inlined_readers(target, before=node).items():
            reads[reader].add(target if in_place else None)
    new: dict[Node, Node] = {}

    def apart(operand: Any, target: Node | None = None) -> Any:
        if not isinstance(operand, Node) or reads[operand] <= {target} - {None}:
            return operand
        if operand not in new:
            new[operand] = stored(operand, updated)
        return new[operand]

    others = [
        list(map(apart, argument, updated)) if isinstance(argument, list) else apart(argument)
        for argument in node.args[1:]
    ]
    if new:
        node.args = (node.args[0], *others)
    return bool(new)

"""An indexed write from a copy of the same tensor (like pytorch/pytorch#197829).

Inductor drops the copy in ``x[i] = x[:n].clone()``, and then reads rows that it has just written.
The same goes for indices that are taken from the tensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

import fxgraft
from fxgraft.graph import packet, value
from fxgraft_shields.copies import stored
from fxgraft_shields.in_place import INDEXED_WRITES, aten, calls_of, may_be_overwritten, owner
from fxgraft_shields.inlining import inlined_readers


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for node in calls_of(graph, INDEXED_WRITES):
        if may_be_overwritten(node.all_input_nodes[0]) and _store_operands(node):
            ctx.remark(
                "applied", "an indexed write reads a copy of the tensor that it writes", node
            )


def _store_operands(node: Node) -> bool:
    args: Any = node.args
    memory, indices, values = owner(args[0]), list(filter(None, args[1])), args[2]
    # A mask is read whole before the write. Inductor itself stores values that it computes from
    # the tensor, unless the indices are a random permutation.
    late = [index for index in indices if value(index).dtype not in (torch.bool, torch.uint8)]
    if owner(values) is memory or any(packet(owner(index)) is aten.randperm for index in indices):
        late.append(values)
    readers = inlined_readers(memory, before=node) if late else {}
    new = {operand: stored(operand, [memory]) for operand in late if operand in readers}
    if new:
        node.args = (args[0], *map_arg(args[1:], lambda operand: new.get(operand, operand)))
    return bool(new)

"""The caller writes a tensor between the forward and the backward (pytorch/pytorch#197887).

Eager raises if it has saved that tensor, and is otherwise unaffected. Inductor saves views that
autograd cannot check, and saves inputs that eager does not, to compute from them again.

Nearly every graph does so, and nearly no caller writes. So this shield changes no code. It has the
host check the versions, and copy what eager would not read if that is small. Its remark comes when
a write is seen.
"""

from __future__ import annotations

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import nbytes, results_of, saved_of
from fxgraft_shields.copies import outputs_of
from fxgraft_shields.in_place import home
from fxgraft_shields.origins import Origins

# All copies together take this many bytes at most, or this share of what is saved if that is more.
_FEW_BYTES = 64 * 1024
_SHARE = 0.01


def guard(graph: Graph, origins: Origins, ctx: fxgraft.Context) -> None:
    outputs = outputs_of(graph)
    saved = {position: home(outputs[position]) for position in saved_of(graph)}
    if not saved:
        return
    exposed: dict[Node, tuple[Node, str | None]] = {
        home(outputs[position]): (outputs[position], origins.memory.get(name))
        for position, name in results_of(graph).items()
    }
    exposed |= {node: (node, node.name) for node in graph.find_nodes(op="placeholder")}
    shared = {position: exposed[memory] for position, memory in saved.items() if memory in exposed}
    unread = [position for position, (_, name) in shared.items() if name not in origins.saved]
    held = sum(nbytes(memory) for memory in set(saved.values()) if memory.op != "placeholder")
    room, limits = max(_FEW_BYTES, int(_SHARE * held)), dict[int, int]()
    for position in sorted(unread, key=lambda position: nbytes(shared[position][0])):
        # What is left is shared out, since sizes may grow in later calls.
        limits[position] = room // (len(unread) - len(limits))
        if (size := nbytes(shared[position][0])) <= room:
            limits[position] = max(size, limits[position])
            room -= size
    for position, (node, _) in shared.items():
        ctx.guard_saved(position, node, limits.get(position, 0))

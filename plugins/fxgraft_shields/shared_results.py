"""Results that share memory with an input or with each other, where eager's do not.

Inductor turns ``x + zeros`` into ``x``, and returns the input that it has updated in place of a
clone of it. A later write to either then changes both. It has no public report.
"""

from __future__ import annotations

from collections import defaultdict

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import results_of
from fxgraft_shields.copies import outputs_of, return_copies
from fxgraft_shields.in_place import home
from fxgraft_shields.origins import Origins


def mend(graph: Graph, origins: Origins, ctx: fxgraft.Context) -> None:
    outputs = outputs_of(graph)
    sharing: dict[Node, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, name in results_of(graph).items():
        # AOTAutograd makes the aliases of an input from the input itself.
        if (in_eager := origins.memory.get(name)) and in_eager not in origins.inputs:
            sharing[home(outputs[position])][in_eager].append(position)
    for memory, groups in sharing.items():
        is_input = memory.op == "placeholder" and memory.name in origins.inputs
        for positions in list(groups.values())[0 if is_input else 1 :]:
            return_copies(graph, positions)
            message = "gave a result memory of its own, as it has in eager"
            ctx.remark("applied", message, outputs[positions[0]])

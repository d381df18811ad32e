"""A copy between inputs, one of which is then written (pytorch/pytorch#198131).

A graph writes its inputs last, one after the other. Once Inductor has dropped the clone in
``spare = a.clone(); a.copy_(b); b.copy_(spare)``, the second write reads what the first has left.
"""

from __future__ import annotations

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import reads_only_sizes, updated_inputs, written
from fxgraft_shields.copies import copy_of
from fxgraft_shields.in_place import aten, earlier_values


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for node, write in updated_inputs(graph).items():
        # Any other write stands where the program has it, and is meant to be seen.
        if write is None or write.target is not aten.copy_.default:
            continue
        for old in earlier_values(node, write):
            late = [user for user in old.users if user > write and _reads(user, old)]
            if late:
                copy = copy_of(old)
                for user in late:
                    user.replace_input_with(old, copy)
                message = "kept the old value of an input, which is needed after its update"
                ctx.remark("applied", message, write.all_input_nodes[-1])


def _reads(user: Node, old: Node) -> bool:
    """Other shields see to the outputs."""
    return not (user.op == "output" or reads_only_sizes(user) or old in written(user))

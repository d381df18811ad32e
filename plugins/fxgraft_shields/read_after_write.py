"""A copy between inputs, one of which is then written (pytorch/pytorch#198131).

A graph writes its inputs last, one after the other. Once Inductor has dropped the clone in
``spare = a.clone(); a.copy_(b); b.copy_(spare)``, the second write reads what the first has left.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import closure, is_view, reads_only_sizes, unpacked, updated_inputs, written
from fxgraft_shields.copies import copy_of
from fxgraft_shields.in_place import aten, new_value, overwritten_by, owner


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for node, write in updated_inputs(graph).items():
        # Any other write stands where the program has it, and is meant to be seen.
        if write is None or write.target is not aten.copy_.default:
            continue
        for old in _old_values(node, write):
            late = [user for user in old.users if user > write and _reads(user, old)]
            if late:
                copy = copy_of(old)
                for user in late:
                    user.replace_input_with(old, copy)
                message = "kept the old value of an input, which is needed after its update"
                ctx.remark("applied", message, write.all_input_nodes[-1])


def _old_values(node: Node, write: Node) -> list[Node]:
    """What may be in the input's memory before ``write``, and is not what that writes."""
    new = new_value(write)

    def sharing(base: Node) -> Iterator[Node]:
        for user in (user for user in base.users if user < write):
            results = [user, *(item for item in user.users if unpacked(item) is user)]
            yield from (r for r in results if overwritten_by(r) is base and r is not new)
            if is_view(user) and owner(user) is owner(base):
                yield user

    return list(closure([node], sharing))


def _reads(user: Node, old: Node) -> bool:
    """Other shields see to the outputs."""
    return not (user.op == "output" or reads_only_sizes(user) or old in written(user))

"""Dead-code removal, and reordering for locality. Both take linear time."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import GraphModule, Node

import fxgraft
from fxgraft.graph import Effect, arrange, effect_of, is_call, learns_a_size


def _is_barrier(node: Node) -> bool:
    """Whether the node must run, and in its place: a mutation, a draw, a collective, a check."""
    if not is_call(node):
        return node.op != "get_attr"
    return bool(effect_of(node) & ~Effect.OPAQUE) or learns_a_size(node)


def remove_dead_code(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    dead = 0
    for node in list(reversed(gm.graph.nodes)):
        if not node.users and not _is_barrier(node):
            gm.graph.erase_node(node)
            dead += 1
    if dead:
        ctx.remark("applied", f"removed {dead} dead nodes", nodes=dead)
    return dead > 0


def reorder_for_locality(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    """Move each producer to just before its first user, within the stretch between barriers."""
    old = list(gm.graph.nodes)
    new: list[Node] = []
    stretch: list[Node] = []
    for node in old:
        stretch.append(node)
        if _is_barrier(node):
            new += _by_first_use(stretch)
            stretch = []
    if new == old:
        return False
    arrange(gm.graph, new)
    ctx.remark("applied", "moved producers next to their first users")
    return True


def _by_first_use(stretch: list[Node]) -> Iterator[Node]:
    """Nodes with no user here keep their order, and each pulls in what it needs."""
    pending = set(stretch)
    # Custom ops keep their order too, since one may be random without saying so.
    anchors = [n for n in stretch if Effect.OPAQUE in effect_of(n) or pending.isdisjoint(n.users)]
    for anchor in anchors:
        pending.remove(anchor)
        stack = [(anchor, iter(anchor.all_input_nodes))]
        while stack:
            source = next((n for n in stack[-1][1] if n in pending), None)
            if source is None:
                yield stack.pop()[0]
            else:
                pending.remove(source)
                stack.append((source, iter(source.all_input_nodes)))

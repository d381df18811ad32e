"""Dead-code removal, and reordering for locality. Both take linear time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

import fxgraft
from fxgraft.patterns import written_by

_COLLECTIVES = ("c10d", "_dtensor", "symm_mem", "fsdp")
_RANDOM = ("inductor_seed", "inductor_random", "inductor_randint", "rand_eager_offset")


def _is_barrier(node: Node) -> bool:
    """Whether the node's place matters: a mutation, a random op, a collective, an assertion."""
    if node.op != "call_function":
        return node.op != "get_attr"
    op = node.target
    if isinstance(op, torch._ops.HigherOrderOperator):
        return True  # its body may hold any of these
    if isinstance(op, torch._ops.OpOverload) and (
        torch.Tag.nondeterministic_seeded in op.tags
        or any(name in op.namespace for name in _COLLECTIVES)
        or any(name in op.name() for name in _RANDOM)
        or not op._schema.returns
    ):
        return True
    return bool(written_by(node) or node.meta.get("unbacked_bindings")) or node.is_impure()


def _is_custom(node: Node) -> bool:
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and op.namespace not in ("aten", "prims")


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
    *body, output = new
    for node in body:
        output.prepend(node)
    ctx.remark("applied", "moved producers next to their first users")
    return True


def _by_first_use(stretch: list[Node]) -> Iterator[Node]:
    """Nodes with no user here keep their order, and each pulls in what it needs."""
    pending = set(stretch)
    # Custom ops keep their order too, since one may be random without saying so.
    anchors = [n for n in stretch if _is_custom(n) or pending.isdisjoint(n.users)]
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

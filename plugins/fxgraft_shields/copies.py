"""Gives readers a copy of their own. At the schedule stage, Inductor drops no copy any more."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fxgraft.graph import Editor, is_call, is_tensor, is_view, packet, unpacked
from fxgraft.inductor.fences import materialize
from fxgraft_shields.in_place import lineage, owner

aten = torch.ops.aten


def copy_of(node: Node, **options: Any) -> Node:
    """It is made where ``node`` is, so before anything can overwrite that."""
    editor = Editor(node.graph)
    if call := unpacked(node):  # a scheduler may have put off picking it
        call.append(node)
    place = node.next
    while place.op == "placeholder":
        place = place.next
    with editor.before(place, like=node if is_call(node) else min(node.users)):
        return editor.call(aten.clone.default, node, **options)


def stored(node: Node, memory: Collection[Node]) -> Node:
    """``node`` in a buffer that is none of these, so that a kernel may read it and write them."""
    result = copy_of(node) if owner(node) in memory else node
    materialize(result)
    return result


def outputs_of(graph: Graph) -> Sequence[Any]:
    return graph.output_node().args[0]  # type: ignore[return-value]


def return_copies(graph: Graph, positions: Collection[int]) -> None:
    """These outputs go on sharing memory with each other, and share it with nothing else."""
    outputs, editor = list(outputs_of(graph)), Editor(graph)
    chains = [list(lineage(outputs[position])) for position in positions]
    shared = [node for node in chains[0] if is_tensor(node) and all(node in c for c in chains)]
    # An offset into the storage means the same only in a copy of all of it.
    by_offset = any(packet(node) is aten.as_strided for chain in chains for node in chain)
    root = shared[-1 if by_offset and len(chains) > 1 else 0]
    copies = {root: copy_of(root)}
    for position, chain in zip(positions, chains):
        for view in reversed(chain[: chain.index(root)]):
            if view not in copies and is_view(view):
                args, kwargs = map_arg((view.args, view.kwargs), lambda n: copies.get(n, n))
                with editor.before(view.next, like=view):
                    copies[view] = editor.call(view.target, *args, **kwargs)
        outputs[position] = copies.get(chain[0]) or copy_of(chain[0])
    graph.output_node().args = (tuple(outputs),)

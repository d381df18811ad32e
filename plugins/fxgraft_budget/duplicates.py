"""Merges equal nodes before planning, as torch's partitioner will do afterwards."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

from fxgraft.graph import effect_of, learns_a_size, unpacked


def merge_duplicates(graph: Graph, nodes: Iterable[Node]) -> int:
    """Returns the number of merged nodes. The graph must be functional, as a joint graph is."""
    first: dict[Any, Node] = {}
    merged = []
    for node in nodes:
        if not (hasattr(node.target, "_schema") or unpacked(node)) or _is_unique(node):
            continue
        # The text tells 1 from 1.0 and True, and names each input.
        twin = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            merged.append(node)
    for node in merged:
        graph.erase_node(node)
    return len(merged)


def _is_unique(node: Node) -> bool:
    is_returned = any(user.op == "output" for user in node.users)
    is_blank = "empty" in str(node.target)
    return is_returned or is_blank or learns_a_size(node) or bool(effect_of(node))

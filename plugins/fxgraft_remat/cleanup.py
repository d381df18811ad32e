"""Tidies the graph after recomputation, so that no value lives longer than it must."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import (
    Effect,
    arguments,
    arrange,
    awaited,
    closure,
    collective_kind,
    effect_of,
    unpacked,
    written,
)
from fxgraft.inductor.ballot import unanimous


def remove_dead_code(graph: Graph, ctx: fxgraft.Context) -> None:
    live = _with_inputs(filter(_must_run, graph.nodes))

    groups: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        if collective_kind(node) not in (None, "wait"):
            groups.setdefault(arguments(node).get("group_name"), []).append(node)
    needed_elsewhere = []
    for name, collectives in groups.items():
        unused = {index for index, node in enumerate(collectives) if node not in live}
        subject = " ".join(str(node.target) for node in collectives)
        agreed = unanimous(name, subject, unused)
        needed_elsewhere += [collectives[index] for index in sorted(unused - agreed)]
    for node in needed_elsewhere:
        ctx.remark("declined", f"kept the unused {node.name}: another rank uses its result", node)
    live |= _with_inputs(needed_elsewhere)
    waits = (node for node in graph.nodes if collective_kind(node) == "wait")
    live |= _with_inputs([wait for wait in waits if (awaited(wait) or wait.args[0]) in live])

    for node in reversed(graph.nodes):
        if node not in live:
            graph.erase_node(node)


def _must_run(node: Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    # The ranks vote on an unused collective. An unused draw still moves the generator on.
    return not collective_kind(node) and bool(effect_of(node) & ~Effect.OPAQUE)


def _with_inputs(roots: Iterable[Node]) -> dict[Node, None]:
    return closure(roots, lambda node: node.all_input_nodes)


def raise_getitems(graph: Graph) -> None:
    """Unpack each result at once, so that one used late does not keep the others alive."""
    # Each node is ranked behind an anchor, a node that stays. A getitem takes its inputs' latest.
    anchor: dict[Node, int] = {}
    floor = last_write = -1
    for index, node in enumerate(graph.nodes):
        anchor[node] = index
        if node.op == "placeholder":
            floor = index
        elif written(node):
            last_write = index
        elif node.target is operator.getitem:
            # Indexing a tensor reads it, and must not pass a write.
            limit = floor if unpacked(node) else max(floor, last_write)
            anchor[node] = max([limit, *(anchor[source] for source in node.all_input_nodes)])
    arrange(graph, sorted(anchor, key=anchor.__getitem__))

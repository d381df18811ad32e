"""Tidies the graph after recomputation, so that no value lives longer than it must."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

import fxgraft
from fxgraft.inductor.ballot import unanimous
from fxgraft_remat import nodes


def remove_dead_code(graph: Graph, ctx: fxgraft.Context) -> None:
    live: set[Node] = set()
    _keep(filter(_must_run, graph.nodes), live)

    groups: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        if nodes.is_collective(node) and not nodes.is_wait(node):
            groups.setdefault(nodes.arguments(node).get("group_name"), []).append(node)
    needed_elsewhere = []
    for name, collectives in groups.items():
        unused = {index for index, node in enumerate(collectives) if node not in live}
        subject = " ".join(str(node.target) for node in collectives)
        agreed = unanimous(name, subject, unused)
        needed_elsewhere += [collectives[index] for index in sorted(unused - agreed)]
    for node in needed_elsewhere:
        ctx.remark("declined", f"kept the unused {node.name}: another rank uses its result", node)
    _keep(needed_elsewhere, live)
    _keep([n for n in graph.nodes if nodes.is_wait(n) and _collective_of(n) in live], live)

    for node in reversed(graph.nodes):
        if node not in live:
            graph.erase_node(node)


def _must_run(node: Node) -> bool:
    if node.op in ("placeholder", "output"):
        return True
    # An unused draw still moves the generator on.
    return any(nodes.has_effect(n) or nodes.is_random(n) for n in (node, *nodes.inner_nodes(node)))


def _collective_of(wait: Node) -> Node:
    source = wait.all_input_nodes[0]
    return nodes.unpacked(source) or source


def _keep(roots: Iterable[Node], live: set[Node]) -> None:
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in live:
            live.add(node)
            pending += node.all_input_nodes


def raise_getitems(graph: Graph) -> None:
    """Unpack each result at once, so that one used late does not keep the others alive."""
    # Each node is ranked behind an anchor, a node that stays. A getitem takes its inputs' latest.
    anchor: dict[Node, int] = {}
    floor = last_write = -1
    for index, node in enumerate(graph.nodes):
        anchor[node] = index
        if node.op == "placeholder":
            floor = index
        elif nodes.written(node):
            last_write = index
        elif node.target is operator.getitem:
            # Indexing a tensor reads it, and must not pass a write.
            limit = floor if nodes.unpacked(node) else max(floor, last_write)
            anchor[node] = max([limit, *(anchor[source] for source in node.all_input_nodes)])
    nodes.arrange(graph, sorted(anchor, key=anchor.__getitem__))

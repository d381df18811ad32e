"""Puts each half's kernels in the planned order, before Inductor's own rewrites."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule, Node

from fxgraft.graph import arrange, closure, is_call, ordering_edges, views_of
from fxgraft.graph.kernels import Kernel, kernels_of
from fxgraft.inductor import fences


def put_in_order(gm: GraphModule, phase: str) -> None:
    if phase == "backward":
        _sink_copies(gm)
    _remake(gm.graph)
    _keep_matmuls(gm.graph)


def _sink_copies(gm: GraphModule) -> None:
    """Recompute a value for the first kernel that reads it, and not for a node that is fused."""
    graph, edges = gm.graph, ordering_edges(gm)
    kernels = [kernel.node for kernel in kernels_of(list(graph.nodes), "planned")]
    anchors = {node for node in kernels if "recompute" not in node.meta or not node.users}
    placed = dict.fromkeys(
        node for node in graph.nodes if not is_call(node) and node.op != "output"
    )

    def missing(node: Node) -> list[Node]:
        return [n for n in (*node.all_input_nodes, *edges.get(node, ())) if n not in placed]

    for node in graph.nodes:
        if node not in placed and (node in anchors or not node.users):
            placed |= dict.fromkeys(sorted(closure([node], missing)))
    arrange(graph, list(placed))


def _remake(graph: Graph) -> None:
    remade: dict[object, Kernel] = {}
    for kernel in kernels_of(list(graph.nodes), "planned"):
        for source in [remade[buffer] for buffer in kernel.reads if buffer in remade]:
            own = [source.node, *source.inlined]
            compute_again(kernel.node, [*own, *kernel.inlined], own, {})
        if kernel.is_remade:
            remade |= dict.fromkeys(kernel.makes, kernel)
    graph.eliminate_dead_code()


def _keep_matmuls(graph: Graph) -> None:
    """Inductor would merge a matmul into a later sum, and so keep its operands alive until then."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
        users = (user for view in views_of(node) for user in view.users)
        if any(user.target is torch.ops.aten.add.Tensor for user in users):
            fences.materialize(node)


def compute_again(
    reader: Node, inlined: Collection[Node], stale: Collection[Node], copies: dict[Node, Node]
) -> None:
    """Give ``reader`` its own copy of each ``stale`` node, and of what it inlines of those."""
    graph = reader.graph
    with graph.inserting_before(reader):
        for node in sorted(set(inlined)):
            reads_a_copy = not copies.keys().isdisjoint(node.all_input_nodes)
            if node not in copies and (reads_a_copy or node in stale):
                copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
    for source in filter(copies.__contains__, reader.all_input_nodes):
        reader.replace_input_with(source, copies[source])

"""Reads and changes the ``activation_memory_budget`` that torch's partitioner will use."""

from __future__ import annotations

from torch._functorch import config
from torch.fx import Graph, GraphModule, Node

# Where ``torch.autograd.graph.region_activation_memory_budget`` leaves its value on a node.
_ANNOTATION = "_region_activation_memory_budget"


def _annotated(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if _ANNOTATION in (node.meta.get("custom") or ())]


def of(graph: Graph) -> float:
    """A region's budget, else a node's, else the global one."""
    for node in _annotated(graph):
        return node.meta["custom"][_ANNOTATION]
    on_nodes = (node.meta.get("memory_budget") for node in graph.nodes)
    return next((b for b in on_nodes if isinstance(b, float)), config.activation_memory_budget)


def custom_meta(graph: Graph, budget: float) -> dict[str, float]:
    """What a new node of this graph needs in its "custom" metadata."""
    return {_ANNOTATION: budget} if _annotated(graph) else {}


def change(gm: GraphModule, budget: float) -> None:
    # The partitioner takes the first node that names a budget, and no pass removes an input.
    next(iter(gm.graph.nodes)).meta["memory_budget"] = budget
    for module in gm.modules():
        for node in _annotated(module.graph) if isinstance(module, GraphModule) else ():
            node.meta["custom"] = node.meta["custom"] | {_ANNOTATION: budget}

"""Reads and changes the ``activation_memory_budget`` that torch's partitioner will use."""

from __future__ import annotations

from torch.fx import Graph, GraphModule, Node

# Where ``torch.autograd.graph.region_activation_memory_budget`` leaves its value on a node.
_ANNOTATION = "_region_activation_memory_budget"


def _annotated(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if _ANNOTATION in (node.meta.get("custom") or ())]


def saved_share(graph: Graph) -> float:
    """A region's budget, else a node's, else the global one."""
    from torch._functorch import config

    for node in _annotated(graph):
        return node.meta["custom"][_ANNOTATION]
    on_nodes = (node.meta.get("memory_budget") for node in graph.nodes)
    return next((b for b in on_nodes if isinstance(b, float)), config.activation_memory_budget)


def set_saved_share(gm: GraphModule, share: float) -> dict[str, float]:
    """Returns what each node that is added later needs in its "custom" metadata."""
    # The partitioner takes the first node that names a budget, and no pass removes an input.
    next(iter(gm.graph.nodes)).meta["memory_budget"] = share
    for module in gm.modules():
        for node in _annotated(module.graph) if isinstance(module, GraphModule) else ():
            node.meta["custom"] = node.meta["custom"] | {_ANNOTATION: share}
    return {_ANNOTATION: share} if _annotated(gm.graph) else {}

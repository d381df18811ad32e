"""Reads and changes what torch's partitioner goes by: the nodes' tags, and its memory budget."""

from __future__ import annotations

from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.graph.values import tensors
from fxgraft.inductor.internals.settings import aot_settings

# Where ``torch.autograd.graph.region_activation_memory_budget`` leaves its value on a node.
_ANNOTATION = "_region_activation_memory_budget"


def is_pinned(node: Node) -> bool:
    """Whether the node is tagged to be saved, so that the backward will not compute it again."""
    return node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE


def will_recompute(node: Node) -> bool:
    """Whether the node is tagged to be recomputed, and is not the saved end of a checkpoint."""
    if not _is_tagged(node):
        return False
    tagged_users = [user for user in node.users if _is_tagged(user) and tensors(user)]
    if node.meta.get("has_backward_hook") and not tagged_users:
        return False  # the hook may provide what recomputing it needs, as FSDP's does
    mine = node.meta.get("ac_graph_id")
    return mine is None or all(u.meta.get("ac_graph_id", mine) <= mine for u in tagged_users)


def _is_tagged(node: Node) -> bool:
    tags = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    return node.meta.get("recompute") in tags


def _annotated(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if _ANNOTATION in (node.meta.get("custom") or ())]


def activation_budget(graph: Graph) -> float:
    """A region's budget, else a node's, else the global one."""
    for node in _annotated(graph):
        return node.meta["custom"][_ANNOTATION]
    on_nodes = (node.meta.get("memory_budget") for node in graph.nodes)
    return next(
        (b for b in on_nodes if isinstance(b, float)), aot_settings().activation_memory_budget
    )


def set_activation_budget(gm: GraphModule, share: float) -> dict[str, float]:
    """Returns what each node that is added later needs in its "custom" metadata."""
    # The partitioner takes the first node that names a budget, and no pass removes an input.
    next(iter(gm.graph.nodes)).meta["memory_budget"] = share
    for module in gm.modules():
        for node in _annotated(module.graph) if isinstance(module, GraphModule) else ():
            node.meta["custom"] = node.meta["custom"] | {_ANNOTATION: share}
    return {_ANNOTATION: share} if _annotated(gm.graph) else {}

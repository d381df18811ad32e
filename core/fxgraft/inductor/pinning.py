"""Makes an order of collectives and kernels survive Inductor's scheduler, with ``fences``."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

from torch.fx import Graph, GraphModule, Node

from fxgraft.graph import collective_kind, is_tensor
from fxgraft.graph.calls import invocation
from fxgraft.inductor.fences import PIN, mark, missing_from_lowering

__all__ = ["cannot_pin", "pin"]


def cannot_pin(gm: GraphModule) -> str | None:
    """Why a new order of this graph would not be kept or would not be safe, or None."""
    from torch._inductor import config

    if missing_from_lowering("additional_buffer_deps"):
        return "this version of Inductor takes no ordering edges"
    distributed = getattr(config, "aten_distributed_optimizations", None)
    if getattr(distributed, "enable_overlap_scheduling", False):
        return "Inductor's aten_distributed_optimizations.enable_overlap_scheduling is on"
    if config.reorder_for_compute_comm_overlap:
        return "Inductor's reorder_for_compute_comm_overlap is on"
    for node in gm.graph.nodes:
        if getattr(invocation(node).target, "namespace", "") == "streams":
            return "the graph orders its own work with streams and events"
        # Only a wait stops Inductor from reusing the memory that a collective is still reading.
        if collective_kind(node) not in (None, "wait") and not _is_awaited(node):
            return f"the graph does not wait for {node.name} itself"
    return None


def _is_awaited(node: Node) -> bool:
    return any(
        _is_awaited(user) if user.target is operator.getitem else collective_kind(user) == "wait"
        for user in node.users
    )


def pin(graph: Graph, held: Mapping[tuple[Node, Node], Sequence[Node]]) -> None:
    """Keep collectives, waits and library kernels on their side of each other, as they stand.

    Generated kernels may still move and fuse freely, save for those in ``held``. That maps the
    first and last of a run of nodes to the values that the run must have computed by its end.
    """
    for (first, last), values in held.items():
        with graph.inserting_before(first):
            mark(graph, PIN, [])
        with graph.inserting_after(last):
            mark(graph, PIN, list(filter(is_tensor, values)))
    with graph.inserting_before(graph.output_node()):
        mark(graph, PIN, [])

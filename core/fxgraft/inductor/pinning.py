"""Makes an order of collectives and kernels survive Inductor's scheduler.

A fence is a node with no result. When Inductor lowers it, it gives the operations lowered since
the previous fence ordering edges, of the kind that ``control_deps`` makes. Unlike
``control_deps`` it wraps no node, so what would fuse still fuses, an all-reduce is still made in
place, and nodes that other passes have pinned or given a lowering need no special care.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import has_side_effect

from fxgraft.inductor.effects import call_of, collective_kind

__all__ = ["cannot_pin", "pin"]


def cannot_pin(gm: GraphModule) -> str | None:
    """Why a new order of this graph would not be kept or would not be safe, or None."""
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering

    if "additional_buffer_deps" not in GraphLowering.__init__.__code__.co_names:
        return "this version of Inductor takes no ordering edges"
    distributed = getattr(config, "aten_distributed_optimizations", None)
    if getattr(distributed, "enable_overlap_scheduling", False):
        return "Inductor's aten_distributed_optimizations.enable_overlap_scheduling is on"
    if config.reorder_for_compute_comm_overlap:
        return "Inductor's reorder_for_compute_comm_overlap is on"
    for node in gm.graph.nodes:
        if getattr(call_of(node).target, "namespace", "") == "streams":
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
            graph.call_function(fence).meta["val"] = None
        with graph.inserting_after(last):
            graph.call_function(fence, tuple(values)).meta["val"] = None
    with graph.inserting_before(graph.output_node()):
        graph.call_function(fence).meta["val"] = None


@dataclass
class _Progress:
    seen: int = 0
    """How many of the graph's operations have their edges."""
    communication: str | None = None
    """The latest collective or wait."""
    since: list[str] = field(default_factory=list)
    """The buffers that the next collective or wait must follow."""


_progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()


@has_side_effect
def fence(*values: Any) -> None:
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    lowering = V.graph
    if getattr(getattr(lowering, "current_node", None), "target", None) is not fence:
        return  # the graph is being run, not lowered
    results = set()
    for value in values:
        if isinstance(value, ir.TensorBox):
            value.realize()
            results.add(value.maybe_get_name())
    progress = _progress.setdefault(lowering, _Progress())
    for op in lowering.operations[progress.seen :]:
        is_library = isinstance(op, (ir.ExternKernel, ir.TemplateBuffer))
        if not (is_library or values):
            continue
        edges = lowering.additional_buffer_deps[op.get_operation_name()]
        if progress.communication is not None:
            edges.add(progress.communication)
        names = [buffer.get_name() for buffer in op.get_outputs()][:1]
        if isinstance(op, ir._CollectiveKernel):
            edges.update(progress.since)
            progress.communication, progress.since = names[0], []
        elif is_library or results.intersection(names):
            # An edge from a kernel's temporary would force that into memory.
            progress.since += names
    progress.seen = len(lowering.operations)


fence._inductor_lowering_function = True  # type: ignore[attr-defined]
fence._inductor_lowering_output_metadata_fn = lambda *values: None  # type: ignore[attr-defined]

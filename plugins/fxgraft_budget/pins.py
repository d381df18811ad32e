"""Holds Inductor to the plan: it stores what the plan stores, and keeps its kernels in order."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule, Node

import fxgraft
from fxgraft.graph import (
    Effect,
    Kernel,
    arrange,
    closure,
    effect_of,
    is_call,
    is_pointwise,
    is_tensor,
    is_view,
    kernels_of,
    ordering_edges,
    tensors,
    unpacked,
    views_of,
)
from fxgraft.inductor import fences
from fxgraft_budget.runs import end_run_after, ends_run
from fxgraft_budget.step import is_remade

_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def put_in_order(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    """Runs before Inductor's own rewrites."""
    if computes_only_scalars(gm.graph):
        return False
    if ctx.phase == "backward":
        _sink_copies(gm)
    _remake(gm.graph)
    _keep_matmuls(gm.graph)
    ctx.remark("applied", "put the kernels in the planned order")
    return True


def pin(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    """With a fence before each library call, only neighbours fuse, and nothing is hoisted."""
    if computes_only_scalars(gm.graph):
        return False
    is_relaid = has_convolutions(gm.graph)
    starts: list[Node] = []
    earlier: set[Node] = set()
    present: set[Node] = set()
    copies: dict[Node, Node] = {}
    for kernel in kernels_of(gm.graph):
        node = kernel.node
        if kernel.is_generated:
            # Inductor might store what kernels on both sides of a fence inline.
            _compute_again(node, kernel.inlined, earlier, copies)
            present.update(n for n in kernel.inlined if is_tensor(n) and not is_view(n))
            if kernel.makes and is_tensor(node):
                fences.materialize(_as_viewed(node) if is_relaid else node)
            elif "pool" in str(node.target):  # a small window is unrolled, and then inlined
                for result in filter(unpacked, [*node.users]):
                    node.append(result)
                    fences.materialize(result)
            if ends_run(kernel):
                starts += end_run_after(node)
                earlier |= present
                present, copies = set(), {}
        elif (
            is_call(node)
            and kernel.makes
            and not effect_of(node) & (Effect.COMMUNICATES | Effect.WAITS)
        ):
            starts.append(node)
            earlier |= present
            present, copies = set(), {}
    fences.insert_fences(gm.graph, starts, free_early=True)
    gm.graph.eliminate_dead_code()
    ctx.remark("applied", f"pinned the planned order with {len(starts)} fences")
    return True


def computes_only_scalars(graph: Graph) -> bool:
    """Then it has no memory to plan. FlexAttention's ``score_mod`` and ``mask_mod`` are such."""
    calls = (node for node in graph.nodes if is_call(node) and not is_view(node))
    return all(tensor.dim() == 0 for node in calls for tensor in tensors(node))


def has_convolutions(graph: Graph) -> bool:
    """Inductor then chooses the layouts of all tensors with four dimensions."""
    return any("convolution" in str(node.target) for node in graph.nodes)


def _as_viewed(node: Node) -> Node:
    """Near a convolution Inductor stores the channels last, and each reader of a reshape copies it.

    So a pointwise value is computed straight into its new shape.
    """
    stored = node
    while len(node.users) == 1 and (view := next(iter(node.users))).target in _RESHAPES:
        if view.all_input_nodes != [node]:
            break
        node.append(view)
        node = view
    if node is stored or not is_pointwise(stored):
        return node
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    node.replace_all_uses_with(copy, lambda user: user is not copy, propagate_meta=True)
    return copy


def _sink_copies(gm: GraphModule) -> None:
    """Recompute a value for the first kernel that reads it, and not for a node that is fused."""
    graph, edges = gm.graph, ordering_edges(gm)
    kernels = [kernel.node for kernel in kernels_of(graph)]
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
    for kernel in kernels_of(graph):
        for source in [remade[buffer] for buffer in kernel.reads if buffer in remade]:
            own = [source.node, *source.inlined]
            _compute_again(kernel.node, [*own, *kernel.inlined], own, {})
        if is_remade(kernel):
            remade |= dict.fromkeys(kernel.makes, kernel)
    graph.eliminate_dead_code()


def _keep_matmuls(graph: Graph) -> None:
    """Inductor would merge a matmul into a later sum, and so keep its operands alive until then."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
        users = (user for view in views_of(node) for user in view.users)
        if any(user.target is torch.ops.aten.add.Tensor for user in users):
            fences.materialize(node)


def _compute_again(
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

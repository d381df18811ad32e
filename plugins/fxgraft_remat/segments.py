"""Pins the segments of the step in the generated code, with a fence between each two."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

import fxgraft
from fxgraft.graph import (
    arrange,
    is_call,
    is_pointwise,
    is_tensor,
    launches_kernel,
    nbytes,
    owners,
    readers,
    tensors,
    written,
)
from fxgraft.inductor import fences
from fxgraft_remat import places, policies
from fxgraft_remat.order import is_product

# Inductor stops inlining an expression well before it reads this many buffers.
_MAX_INLINED_READS = 16


def pin(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    graph = gm.graph
    if not any(map(places.of, graph.nodes)):
        return ctx.phase == "backward" and _pin_copies(graph, ctx)
    starts = _segment_starts(list(graph.nodes))
    _write_back_early(graph)
    starts |= {node.next for node in _spending_products(list(graph.nodes))}
    for node in _worth_a_buffer(list(graph.nodes), starts):
        fences.materialize(node)
    fences.insert_fences(graph, [node for node in graph.nodes if node in starts])
    ctx.remark("applied", f"pinned the step's order with {len(starts)} fences", fences=len(starts))
    return True


def _pin_copies(graph: Graph, ctx: fxgraft.Context) -> bool:
    """The partitioner puts each run of copies before its first reader. Inductor would hoist it."""
    calls = filter(launches_kernel, graph.nodes)
    runs = itertools.groupby(calls, policies.is_chosen)
    starts = [next(run) for is_copy, run in runs if is_copy]
    if starts:
        fences.insert_fences(graph, starts)
        ctx.remark("applied", f"kept recomputation late with {len(starts)} fences")
    return bool(starts)


def _segment_starts(order: Sequence[Node]) -> set[Node]:
    """The first node of each segment but the first.

    Another pass may have moved nodes on purpose, as overlap does to prefetch. Those stay where it
    put them: the segments are read off the longest subsequence that is still in order.
    """
    segment = {node: place.segment for node in order if (place := places.of(node))}
    tails: list[Node] = []  # the best last node for a subsequence of each length
    previous: dict[Node, Node | None] = {}
    for node in segment:
        length = bisect.bisect_right(tails, segment[node], key=segment.__getitem__)
        previous[node] = tails[length - 1] if length else None
        tails[length : length + 1] = [node]
    starts, node = set(), tails[-1]
    while (earlier := previous[node]) is not None:
        if segment[earlier] != segment[node]:
            starts.add(node)
        node = earlier
    return starts


def _spending_products(order: Sequence[Node]) -> Iterator[Node]:
    """The backward's matmuls that are the last reader of a recomputed pointwise value.

    Inductor would fuse an activation with its own gradient, since both read the same input. That
    holds four buffers at once, where spending the activation first holds two.
    """
    for node, read_by in readers(order, owners(order)).items():
        if read_by and places.role(node) == "copy" and is_pointwise(node):
            last = read_by[-1]
            if is_product(last) and places.role(last) == "backward":
                yield last


def _write_back_early(graph: Graph) -> None:
    """Write each mutated input once its old value has been read, not at the end of the step.

    A gradient that is added to ``.grad``, or applied to its weight, can then be freed at once.
    """
    order = list(graph.nodes)
    owner = owners(order)
    anchor = {node: index for index, node in enumerate(order)}
    touching: dict[Node, list[Node]] = {node: [] for node in order}
    for node in order:
        for buffer in {owner[source] for source in node.all_input_nodes}:
            touching[buffer].append(node)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if len(node.all_input_nodes) != 2:
            continue
        target, source = node.all_input_nodes
        read_by = touching[target][: touching[target].index(node)]
        # Without a schema there is no telling whether a reader's result is a view of the input.
        plain = all(hasattr(reader.target, "_schema") and not written(reader) for reader in read_by)
        if target.op == "placeholder" and hasattr(source.target, "_schema") and plain:
            anchor[node] = min(anchor[node], max(anchor[other] for other in (source, *read_by)))
    arrange(graph, sorted(order, key=anchor.__getitem__))


def _worth_a_buffer(order: Sequence[Node], starts: set[Node]) -> list[Node]:
    """The values read beyond a fence that are smaller than the buffers they are computed from.

    Inductor would inline them into their readers, and keep those buffers instead.
    """
    segment = dict(zip(order, itertools.accumulate(node in starts for node in order)))
    owner = owners(order)
    read_later = {
        node
        for node, read_by in readers(order[:-1], owner).items()
        if read_by and segment[node] < segment[read_by[-1]]
    }
    holds: dict[Node, set[Node]] = {}
    chosen = []
    for node in order:
        inputs: set[Node] = set().union(*(holds[source] for source in node.all_input_nodes))
        if owner[node] is not node:
            holds[node] = inputs
        elif not is_call(node) or not tensors(node):
            holds[node] = set()
        elif is_tensor(node) and node in read_later and sum(map(nbytes, inputs)) > nbytes(node):
            chosen.append(node)
            holds[node] = {node}
        elif is_pointwise(node) and len(inputs) <= _MAX_INLINED_READS:
            holds[node] = inputs
        else:
            holds[node] = {node} if node.all_input_nodes else set()
    return chosen

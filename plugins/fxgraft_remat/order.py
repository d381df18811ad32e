"""Puts the planned order back after Inductor's locality pass, and frees gradients early.

That pass sinks each op to its first reader. A weight gradient has none but the output, so all of
them end up last, and keep every recomputed activation alive until then.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torch.fx import Graph, GraphModule, Node

import fxgraft
from fxgraft.graph import (
    Effect,
    arrange,
    effect_of,
    is_call,
    is_pointwise,
    is_view,
    nbytes,
    owners,
    packet,
    readers,
    stable_order,
    unpacked,
    written,
)
from fxgraft_remat import places, rng

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "convolution_backward")
_STAYS = Effect.ASSERTS | Effect.SIDE_EFFECT | Effect.UNKNOWN


def restore(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    graph = gm.graph
    if not any(map(places.of, graph.nodes)):
        return False
    rng.redraw(graph)
    owner = owners(graph.nodes)
    _produce_late(graph, owner)
    runs = [_in_planned_order(run) for run in _runs(list(graph.nodes))]
    read_by = readers((node for run in runs for node in run), owner)
    arrange(graph, [node for run in runs for node in _consume_early(run, owner, read_by)])
    ctx.remark("applied", "put the step back in the order in which recomputation was planned")
    return True


def is_product(node: Node) -> bool:
    """Whether ``node`` is a matmul or a convolution, whose inputs and result are buffers."""
    return getattr(packet(node), "__name__", "") in _PRODUCTS


def _produce_late(graph: Graph, owner: Mapping[Node, Node]) -> None:
    """Let a gradient that outweighs its inputs wait for its reader, past one recomputation."""
    for node, read_by in readers(graph.nodes, owner).items():
        place = places.of(node)
        if not (place and place.role == "backward" and is_product(node)):
            continue
        first = min(filter(None, map(places.of, read_by)), default=None)
        if not (first and first.role == "backward" and first.segment <= place.segment + 1):
            continue
        inputs = {owner[source] for source in node.all_input_nodes}
        if nbytes(node) >= sum(map(nbytes, filter(is_call, inputs))):
            places.put(node, first)


def _runs(order: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Cut the order around the nodes that nothing may pass."""
    start = 0
    for index, node in enumerate(order):
        unplanned_effect = places.of(node) is None and effect_of(node) & _STAYS
        if node.op in ("placeholder", "output") or written(node) or unplanned_effect:
            yield order[start:index]
            yield [node]
            start = index + 1


def _in_planned_order(run: Sequence[Node]) -> list[Node]:
    """Sort by position as far as the data flow allows. A node with none goes with its reader."""
    position: dict[Node, float] = {}
    for node in reversed(run):
        place = places.of(node)
        of_users = (position[user] for user in node.users if user in position)
        position[node] = place.position if place else min(of_users, default=float("inf"))
    return stable_order(sorted(run, key=position.__getitem__), lambda node: node.all_input_nodes)


def _consume_early(
    run: Sequence[Node], owner: Mapping[Node, Node], read_by: Mapping[Node, Sequence[Node]]
) -> list[Node]:
    """Move a pointwise op on a gradient up to it, if that frees as much as the op allocates.

    A traced ``backward()`` accumulates only after its last gradient. Eager does so after each,
    and so never holds two sets of them.
    """
    anchor = {node: index for index, node in enumerate(run)}
    gradients: set[Node] = set()
    for node in run:
        if (place := places.of(node)) and place.role == "backward":
            gradients.add(node)
        sources = node.all_input_nodes
        if gradients.isdisjoint(sources):
            continue
        after = list(sources)
        if not is_view(unpacked(node) or node):
            if not is_pointwise(node):
                continue
            buffers = {owner[source] for source in sources if is_call(owner[source])}
            freed = [buffer for buffer in buffers if read_by[buffer][-1] is node]
            if sum(map(nbytes, freed)) < nbytes(node):
                continue
            after += [reader for buffer in freed for reader in read_by[buffer][:-1]]
        anchor[node] = max(anchor.get(earlier, 0) for earlier in after)
        gradients.add(node)
        if place and (new := places.of(run[anchor[node]])):
            places.put(node, place._replace(segment=new.segment, role="backward"))
    return sorted(run, key=anchor.__getitem__)

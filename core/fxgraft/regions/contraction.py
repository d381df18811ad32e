"""Checks regions, and orders a graph as steps of which each region is one."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fxgraft.inductor import effects
from fxgraft.inductor.effects import Effect
from fxgraft.regions.region import Region, RegionError


def ordering_edges(gm: GraphModule) -> dict[Node, list[Node]]:
    """For each node, the earlier nodes that it must stay behind though it may not use them.

    A write stays between the reads of its memory that surround it. Random draws and side effects
    keep their order, and so do collectives. No wait overtakes a send or a receive, which a peer
    may need before it can answer. Kernels stay on their side of another plugin's fence. The edges
    number at most a few times those of the graph.
    """
    edges: dict[Node, list[Node]] = defaultdict(list)
    memory = _Memory()
    last: dict[Effect, Node] = {}
    since_barrier: list[Node] = []
    since_fence: list[Node] = []
    learner = exchange = fence = None
    for node in gm.graph.nodes:
        memory.place(node)
        if not node.op.startswith("call"):
            continue
        effect = effects.effect_of(node)
        kind = effects.collective_kind(node)
        after = memory.access(node, is_wait=kind == "wait")
        after += [earlier for shared, earlier in last.items() if shared in effect | Effect.BARRIER]
        if kind == "wait" and exchange is not None:
            after.append(exchange)
        elif kind is None and Effect.COMMUNICATES in effect:
            exchange = node
        if Effect.BARRIER in effect:
            after += since_barrier
            since_barrier = []
        since_barrier.append(node)
        if Effect.FENCE in effect:
            after += since_fence
            fence, since_fence = node, []
        elif kind is None and effects.launches_kernel(node) and not _serves_a_collective(node):
            after += [fence] if fence is not None else []
            since_fence.append(node)
        last.update(dict.fromkeys(effect, node))
        # A size may be named after one that was asserted equal, with no edge to its origin.
        if learner is not None and effects.has_learned_size(node):
            after.append(learner)
        if effects.learns_a_size(node):
            learner = node
        if after:
            edges[node] = list(dict.fromkeys(after))
    return dict(edges)


def _serves_a_collective(node: Node) -> bool:
    """Whether it only prepares an input for a collective, or turns a result into an output."""
    inputs = node.all_input_nodes
    if len(inputs) != 1:
        return False
    if inputs[0].op == "placeholder":
        return all(effects.collective_kind(user) for user in node.users)
    is_result = effects.collective_kind(inputs[0]) == "wait"
    return is_result and all(user.op == "output" for user in node.users)


class _Memory:
    """Follows the reads and writes of each buffer, through all its aliases."""

    def __init__(self) -> None:
        self._buffer: dict[Node, Node] = {}
        self._by_storage: dict[int, Node] = {}
        self._writer: dict[Node, Node] = {}
        self._readers: dict[Node, list[Node]] = defaultdict(list)

    def place(self, node: Node) -> None:
        base, storage = effects.aliased(node), effects.storage_of(node)
        buffer = node if base is None else self._buffer[base]
        if storage is not None:
            known = self._by_storage.setdefault(storage, buffer)
            buffer = known if base is None else buffer
        self._buffer[node] = buffer

    def access(self, node: Node, is_wait: bool) -> list[Node]:
        """Record the node's accesses, and return the nodes whose own conflict with them."""
        reads, writes = node.all_input_nodes, effects.written(node)
        if is_wait:
            # Until the wait, the transfer reads the collective's input and writes its output.
            start = effects.awaited(node)
            writes = [effects.call_of(node).args[0]]
            if start is not None:
                reads += effects.nodes_in(effects.call_of(start).args[0])
        after = []
        for buffer in (self._buffer[n] for n in reads):
            if buffer in self._writer:
                after.append(self._writer[buffer])
            self._readers[buffer].append(node)
        for buffer in (self._buffer[n] for n in writes):
            after += self._readers.pop(buffer, ())
            self._writer[buffer] = node
        return [earlier for earlier in after if earlier is not node]


def contract(
    gm: GraphModule,
    regions: Sequence[Region],
    edges: Mapping[Node, Sequence[Node]] | None = None,
) -> list[tuple[Node, ...]]:
    """The graph as steps, each a region or one other node, in the valid order nearest its own.

    Raises ``RegionError`` if there is no such order. Pass ``ordering_edges(gm)`` if it is at hand.
    """
    position = {node: index for index, node in enumerate(gm.graph.nodes)}
    step_of = _first_positions(position, regions)
    steps: dict[int, list[Node]] = defaultdict(list)
    for node, index in position.items():
        steps[step_of.setdefault(node, index)].append(node)

    edges = ordering_edges(gm) if edges is None else edges
    needs: dict[int, set[int]] = {}
    followers: dict[int, list[int]] = defaultdict(list)
    for step, nodes in steps.items():
        earlier = (e for node in nodes for e in (*node.all_input_nodes, *edges.get(node, ())))
        needs[step] = {step_of[node] for node in earlier} - {step}
        for need in needs[step]:
            followers[need].append(step)

    ready = [step for step in steps if not needs[step]]
    order = []
    while ready:
        order.append(step := heapq.heappop(ready))
        for follower in followers[step]:
            needs[follower].remove(step)
            if not needs[follower]:
                heapq.heappush(ready, follower)
    if len(order) < len(steps):
        raise RegionError(_describe_cycle(steps, needs))
    return [tuple(steps[step]) for step in order]


def _first_positions(position: Mapping[Node, int], regions: Any) -> dict[Node, int]:
    """For each node in a region, where that region begins."""
    if not isinstance(regions, (list, tuple)):
        raise RegionError(f"expected a list of fxgraft.regions.Region, not {regions!r}")
    first: dict[Node, int] = {}
    for region in regions:
        if not isinstance(region, Region):
            raise RegionError(f"expected a fxgraft.regions.Region, not {region!r}")
        for node in region.nodes:
            if node not in position:
                raise RegionError(f"a region holds {node.name}, which is not in this graph")
            if not node.op.startswith("call"):
                raise RegionError(f"a region holds the {node.op} {node.name}, which is not an op")
            if effects.collective_kind(node):
                raise RegionError(f"a region holds {node.name}; a collective or wait never fuses")
            if node in first:
                raise RegionError(f"regions overlap: {node.name} is in two of them")
        first |= dict.fromkeys(region.nodes, min(position[node] for node in region.nodes))
    return first


def _describe_cycle(steps: Mapping[int, Sequence[Node]], needs: Mapping[int, set[int]]) -> str:
    step = next(step for step in steps if needs[step])
    path: dict[int, int] = {}
    while step not in path:
        path[step] = len(path)
        step = min(needs[step])
    cycle = [step, *reversed(list(path)[path[step] :])]
    names = [_name(steps[step]) for step in cycle]
    names[6:-1] = ["..."] if len(names) > 8 else names[6:-1]
    return f"regions would form a cycle: {' before '.join(names)}"


def _name(nodes: Sequence[Node]) -> str:
    return nodes[0].name if len(nodes) == 1 else f"the region {nodes[0].name}..{nodes[-1].name}"

"""The orders in which a graph's nodes may run, and how to put them in one."""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from fxgraft.graph.aliasing import aliased, storages, views_of, written
from fxgraft.graph.calls import invocation
from fxgraft.graph.collectives import awaited, collective_kind
from fxgraft.graph.effects import Effect, effect_of
from fxgraft.graph.facts import has_learned_size, is_call, launches_kernel, learns_a_size
from fxgraft.graph.fakes import BadGraph
from fxgraft.graph.traversal import stable_order
from fxgraft.graph.values import is_tensor, nodes_in

# The nodes that share one of these sets of effects keep their order among themselves.
_CHAINS = (Effect.RANDOM | Effect.OPAQUE | Effect.ASSERTS | Effect.SIDE_EFFECT, Effect.COMMUNICATES)


def arrange(graph: Graph, order: Sequence[Node]) -> None:
    """Put all of the graph's nodes in this order, which ends in the output."""
    if list(graph.nodes) != list(order):
        for node in order[:-1]:
            order[-1].prepend(node)


def restore_order(graph: Graph) -> None:
    """Mend a functional graph in which an edit has left a node before one of its inputs.

    Such a node waits, and the rest stay as they are. Raises ``BadGraph`` if that would reorder
    random ops, mutations or collectives.
    """
    nodes = list(graph.nodes)
    needs = {node: node.all_input_nodes for node in nodes}
    # A functional graph updates its inputs last, so every read means the value before the update.
    for update in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        users = (user for view in views_of(update.all_input_nodes[0]) for user in view.users)
        needs[update] = [*needs[update], *(user for user in users if not _keeps_its_turn(user))]
    place = {node: index for index, node in enumerate(nodes)}
    faults = [(i, place[n]) for i, node in enumerate(nodes) for n in needs[node] if place[n] > i]
    if not faults:
        return
    # Only this stretch is sorted, so that mending after each of many edits stays cheap.
    end = max(needed for _, needed in faults) + 1
    stretch = nodes[faults[0][0] : end]
    for earlier, later in itertools.pairwise(filter(_keeps_its_turn, stretch)):
        needs[later] = [*needs[later], earlier]
    try:
        order = stable_order(stretch, needs.__getitem__)
    except graphlib.CycleError as cycle:
        reason = "the edit would reorder random ops, mutations or collectives"
        raise BadGraph(reason, cycle.args[1][0]) from None
    for node in order:
        nodes[end].prepend(node)


def _keeps_its_turn(node: Node) -> bool:
    return bool(effect_of(node) & ~(Effect.OPAQUE | Effect.ASSERTS))


def ordering_edges(gm: GraphModule) -> dict[Node, list[Node]]:
    """For each node, the earlier nodes that it must stay behind though it may not use them.

    A write stays between the reads of its memory that surround it. Random draws and side effects
    keep their order, and so do collectives. No wait overtakes a send or a receive, which a peer
    may need before it can answer. Kernels stay on their side of another plugin's fence. The edges
    number at most a few times those of the graph.
    """
    edges: dict[Node, list[Node]] = {}
    memory = _Accesses()
    last: dict[Effect, Node] = {}
    since_barrier: list[Node] = []
    since_fence: list[Node] = []
    learner = exchange = fence = None
    for node in gm.graph.nodes:
        memory.place(node)
        if not is_call(node):
            continue
        effect, kind = effect_of(node), collective_kind(node)
        chains = [chain for chain in (*_CHAINS, Effect.UNKNOWN) if chain & effect]
        after = memory.access(node, is_wait=kind == "wait")
        after += [last[chain] for chain in (*chains, Effect.UNKNOWN) if chain in last]
        last.update(dict.fromkeys(chains, node))
        if kind == "wait" and exchange is not None:
            after.append(exchange)
        elif kind is None and Effect.COMMUNICATES in effect:
            exchange = node
        if Effect.UNKNOWN in effect:
            after += since_barrier
            since_barrier = []
        since_barrier.append(node)
        if Effect.FENCE in effect:
            after += since_fence
            fence, since_fence = node, []
        elif kind is None and launches_kernel(node) and not _serves_a_collective(node):
            after += [fence] if fence is not None else []
            since_fence.append(node)
        # A size may be named after one that was asserted equal, with no edge to its origin.
        if learner is not None and has_learned_size(node):
            after.append(learner)
        if learns_a_size(node):
            learner = node
        if after:
            edges[node] = list(dict.fromkeys(after))
    return edges


def _serves_a_collective(node: Node) -> bool:
    """Whether it only prepares an input for a collective, or turns a result into an output."""
    inputs = node.all_input_nodes
    if len(inputs) != 1:
        return False
    if inputs[0].op == "placeholder":
        return all(map(collective_kind, node.users))
    return collective_kind(inputs[0]) == "wait" and all(user.op == "output" for user in node.users)


class _Accesses:
    """Follows the reads and writes of each buffer, through all its aliases."""

    def __init__(self) -> None:
        self._buffer: dict[Node, Node] = {}
        self._by_storage: dict[Hashable, Node] = {}
        self._writer: dict[Node, Node] = {}
        self._readers: dict[Node, list[Node]] = defaultdict(list)

    def place(self, node: Node) -> None:
        base = aliased(node)
        buffer = node if base is None else self._buffer[base]
        for storage in storages(node) if is_tensor(node) else ():
            known = self._by_storage.setdefault(storage, buffer)
            buffer = known if base is None else buffer
        self._buffer[node] = buffer

    def access(self, node: Node, is_wait: bool) -> list[Node]:
        """Record the node's accesses, and return the nodes whose own conflict with them."""
        reads, writes = node.all_input_nodes, written(node)
        if is_wait:
            # Until the wait, the transfer reads the collective's input and writes its output.
            writes = [invocation(node).args[0]]
            if (start := awaited(node)) is not None:
                reads += nodes_in(invocation(start).args[0])
        after = []
        for buffer in (self._buffer[n] for n in reads):
            if buffer in self._writer:
                after.append(self._writer[buffer])
            self._readers[buffer].append(node)
        for buffer in (self._buffer[n] for n in writes):
            after += self._readers.pop(buffer, ())
            self._writer[buffer] = node
        return [earlier for earlier in after if earlier is not node]

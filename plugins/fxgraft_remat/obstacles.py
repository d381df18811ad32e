"""Says why a node of the forward cannot soundly run a second time, in the backward."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import (
    Effect,
    effect_of,
    is_tangent,
    learns_a_size,
    owners,
    updated_inputs,
    written,
)
from fxgraft_remat import keep_draws, operands, rng

_CLONE = torch.ops.aten.clone.default
_WRAPPED_MUTATIONS = ("auto_functionalized", "auto_functionalized_v2")


class Obstacles:
    def __init__(self, graph: Graph, in_backward: Collection[Node]) -> None:
        self._index = {node: index for index, node in enumerate(graph.nodes)}
        self._owner = owners(graph.nodes)
        self._is_partitioned = any(map(is_tangent, graph.find_nodes(op="placeholder")))
        # A partitioned forward updates its inputs before the backward, wherever the update stands.
        places = (self._index[node] for node in in_backward)
        end = len(self._index) if self._is_partitioned else max(places)
        writes = [(node, self._owner[t]) for node in graph.nodes for t in written(node)]
        self._last_write = {
            buffer: self._index[node] for node, buffer in writes if self._index[node] <= end
        }
        self._last_write |= {n: end for n, write in updated_inputs(graph).items() if write is None}
        by_backward = {
            buffer
            for node, buffer in writes
            if node in in_backward or node.meta.get("partitioner_tag") == "must_be_in_backward"
        }
        self.sources = {
            source
            for node, buffer in writes
            if buffer in by_backward
            for source in node.all_input_nodes
        }
        """The values that are written into a buffer which the backward mutates."""

    def of(self, node: Node) -> str | None:
        if self._last_write and self._changes_after(node, node):
            return "it is changed in place afterwards"
        if self._last_write and any(self._changes_after(s, node) for s in node.all_input_nodes):
            return "one of its inputs is changed in place afterwards"
        if written(node) or getattr(node.target, "__name__", "") in _WRAPPED_MUTATIONS:
            return "it works in place, and must run once"
        if effect_of(node) & (Effect.SIDE_EFFECT | Effect.UNKNOWN):
            return "it has a side effect, and must run once"
        if learns_a_size(node):
            return "its size depends on data"
        if self._is_partitioned and not operands.can_keep(node):
            return "it reads a large input that eager lets the caller change before the backward"
        return keep_draws.obstacle(node) if self._is_partitioned else rng.obstacle(node)

    def _changes_after(self, value: Node, node: Node) -> bool:
        buffer = self._owner[value]
        # Before it partitions a graph, Inductor removes the copies that look needless.
        while self._is_partitioned and buffer is not node and buffer.target is _CLONE:
            buffer = self._owner[buffer.all_input_nodes[0]]
        return self._last_write.get(buffer, -1) > self._index[node]


def report(obstacles: Mapping[str, Sequence[Node]], ctx: fxgraft.Context) -> None:
    for reason, (first, *rest) in obstacles.items():
        others = f" (and {len(rest)} more)" if rest else ""
        ctx.remark(
            "declined", f"saved {first.name}{others} instead of recomputing: {reason}", first
        )

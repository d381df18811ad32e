"""A cheap record of a graph module, to tell what a pass changed and to undo it in place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node, map_arg


class NodeState(NamedTuple):
    name: str
    op: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    type: Any
    meta: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> NodeState:
        # args and kwargs are immutable, and replaced whole on every edit.
        meta = dict(node.meta)
        if isinstance(meta.get("custom"), dict):
            meta["custom"] = dict(meta["custom"])
        return cls(node.name, node.op, node.target, node.args, node.kwargs, node.type, meta)

    def same_call(self, node: Node) -> bool:
        return (
            node.op == self.op
            and node.target == self.target
            and node.args is self.args
            and node.kwargs is self.kwargs
        )


class Snapshot:
    def __init__(self, gm: GraphModule) -> None:
        self.gm, self.graph = gm, gm.graph
        self.nodes = {node: NodeState.of(node) for node in gm.graph.nodes}
        self._members = {
            name: dict(vars(gm)[name]) for name in ("_modules", "_parameters", "_buffers")
        }
        self._attributes = dict(vars(gm))
        self.children = [Snapshot(m) for m in gm.children() if isinstance(m, GraphModule)]

    def edited(self) -> list[Node]:
        """The nodes that are new, or whose call has changed."""
        states = self.nodes
        return [n for n in self.gm.graph.nodes if n not in states or not states[n].same_call(n)]

    def removed(self) -> list[Node]:
        alive = set(self.gm.graph.nodes)
        return [node for node in self.nodes if node not in alive]

    def changed(self) -> bool:
        return (
            list(self.gm.graph.nodes) != list(self.nodes)
            or bool(self.edited())
            or any(child.changed() for child in self.children)
        )

    def restore(self) -> None:
        """Put everything back, names included, in the ``Graph`` object that Inductor holds."""
        for child in self.children:
            child.restore()
        vars(self.gm).clear()
        vars(self.gm).update(self._attributes)
        for name, members in self._members.items():
            vars(self.gm)[name] = dict(members)
        self._refill(self.nodes.items())

    def adopt(self) -> None:
        """If the pass set a new ``gm.graph``, move its nodes into the original object."""
        if self.gm.graph is not self.graph:
            self._refill([(node, NodeState.of(node)) for node in self.gm.graph.nodes])

    def _refill(self, states: Iterable[tuple[Node, NodeState]]) -> None:
        # Starting afresh also mends a graph too broken for erase_node.
        graph, codegen = self.graph, self.graph._codegen
        Graph.__init__(graph, self.gm, graph._tracer_cls, graph._tracer_extras)
        graph._codegen = codegen
        copies: dict[Node, Node] = {}
        for node, state in states:
            args, kwargs = map_arg((state.args, state.kwargs), copies.__getitem__)
            copy = graph.create_node(state.op, state.target, args, kwargs, state.name, state.type)
            copy.name, copy.meta = state.name, dict(state.meta)
            copies[node] = copy
        self.gm.graph = graph

"""A cheap record of a graph module, to tell what a pass changed and to undo it in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node, map_arg

# torch's record of where a node came from. It is large, and nothing is computed from it later.
_PROVENANCE = {"from_node", "source_fn_stack", "fwd_source_fn_stack", "fwd_nn_module_stack"}
_CONTAINERS = (dict, list, set)


def _copy_meta(meta: dict[str, Any]) -> dict[str, Any]:
    copy = dict(meta)
    for key, value in meta.items():
        if type(value) in _CONTAINERS and key not in _PROVENANCE:
            copy[key] = _copy(value)
    return copy


def _copy(value: Any) -> Any:
    """Copies containers at any depth, and shares all else."""
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return type(value)(map(_copy, value)) if type(value) in _CONTAINERS else value


def _same(old: Any, new: Any) -> bool:
    """Never ``==`` on an object: on tensors and symbolic sizes that computes, or adds a guard."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is dict:
        return old.keys() == new.keys() and all(
            value is new[key] or _same(value, new[key]) for key, value in old.items()
        )
    if type(old) in (list, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return type(old) in (str, int, float, set) and old == new


@contextlib.contextmanager
def metadata_kept(nodes: Iterable[Node]) -> Iterator[None]:
    """Undo whatever the block does to the ``meta`` of these nodes."""
    saved = {node: _copy_meta(node.meta) for node in nodes}
    try:
        yield
    finally:
        for node, meta in saved.items():
            if not _same(meta, node.meta):
                node.meta = meta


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
        meta = _copy_meta(node.meta)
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
        self._attributes, self._meta = dict(vars(gm)), _copy(gm.meta)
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
            or not all(_same(state.meta, node.meta) for node, state in self.nodes.items())
            or not _same(self._meta, self.gm.meta)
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
        self.gm.meta = _copy(self._meta)
        self._refill(self.nodes.items())

    def restore_metadata(self) -> None:
        """Put back only the ``meta`` of the nodes that were there."""
        for node, state in self.nodes.items():
            if not _same(state.meta, node.meta):
                node.meta = _copy_meta(state.meta)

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
            copy.name, copy.meta = state.name, _copy_meta(state.meta)
            copies[node] = copy
        self.gm.graph = graph

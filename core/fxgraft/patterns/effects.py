"""Which calls write to which memory. Aliases are read from the storages of fake tensors."""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node

from fxgraft.inductor.fakes import MAY_WRITE
from fxgraft.inductor.recording import leaves, tensors_in
from fxgraft.patterns.schemas import arguments, parameters

_IN_PLACE = {operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv}


def written_by(node: Node) -> list[Node]:
    """The inputs that ``node`` may change in place."""
    target = node.target
    if MAY_WRITE in node.meta:
        return node.all_input_nodes if node.meta[MAY_WRITE] else []
    if isinstance(target, OpOverload):
        declared = parameters(target)
        names = declared.written
        if "running_mean" in declared.names and not names:
            given = arguments(node)  # the norms update their statistics without saying so
            if "backward" not in target.name() and "functional" not in target.name():
                is_updating = given.get("training") or given.get("use_input_stats")
                names = ("running_mean", "running_var") if is_updating else ()
        if not names:
            return []
        given = arguments(node)
        return [n for n in leaves([given[name] for name in names]) if isinstance(n, Node)]
    if isinstance(target, HigherOrderOperator):
        return node.all_input_nodes if target.name().endswith("_mutation") else []
    if target in _IN_PLACE or (node.op == "call_method" and str(target).endswith("_")):
        return node.all_input_nodes[:1]
    return []


def storages(value: Any) -> set[Hashable]:
    """Identifies the memory of a value or a node. Nodes with no value may all alias."""
    if isinstance(value, Node):
        if "val" not in value.meta:
            return {None}
        value = value.meta["val"]
    return {_storage(tensor) for tensor in tensors_in(value)}


def _storage(tensor: torch.Tensor) -> Hashable:
    try:
        return tensor.untyped_storage()._cdata
    except (RuntimeError, NotImplementedError):
        return id(tensor)


class Effects:
    """The writes of one graph by storage, in the graph's order."""

    def __init__(self, graph: Graph) -> None:
        self._writers: dict[Hashable, list[Node]] = defaultdict(list)
        self._returned: set[Hashable] = set()
        self.add(graph.nodes)

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op == "output":
                self._returned.update(*map(storages, node.all_input_nodes))
            for storage in set().union(*map(storages, written_by(node))):
                bisect.insort(self._writers[storage], node)

    @property
    def any_writes(self) -> bool:
        return bool(self._writers)

    def writers(self, memory: Collection[Hashable], after: Node) -> Iterator[Node]:
        """The calls that follow ``after`` and write to any of ``memory``."""
        for storage in memory:
            nodes = self._writers.get(storage, [])
            yield from (n for n in nodes[bisect.bisect_right(nodes, after) :] if not n._erased)

    def last_write(self, node: Node, before: Node) -> Node | None:
        """The last call between ``node`` and ``before`` that writes to the memory of ``node``."""
        if not self._writers:
            return None
        return max((w for w in self.writers(storages(node), node) if w < before), default=None)

    def observable(self, memory: Collection[Hashable], after: Node) -> bool:
        """Whether it matters what ``memory`` aliases: it is returned, or written later."""
        return not self._returned.isdisjoint(memory) or any(self.writers(memory, after))

"""An index of a graph's in-place writes, which a match must not be moved across."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator

from torch.fx import Graph, Node

from fxgraft.graph.aliasing import storages, written
from fxgraft.inductor.internals.nodes import is_erased


class Writes:
    """The writes of one graph by storage, in the graph's order."""

    def __init__(self, graph: Graph) -> None:
        self._writers: dict[Hashable, list[Node]] = defaultdict(list)
        self._returned: set[Hashable] = set()
        self.add(graph.nodes)

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op == "output":
                self._returned.update(*map(storages, node.all_input_nodes))
            for storage in set().union(*map(storages, written(node))):
                bisect.insort(self._writers[storage], node)

    @property
    def any_writes(self) -> bool:
        return bool(self._writers)

    def writers(self, memory: Collection[Hashable], after: Node) -> Iterator[Node]:
        """The calls that follow ``after`` and write to any of ``memory``."""
        for storage in memory:
            nodes = self._writers.get(storage, [])
            yield from (n for n in nodes[bisect.bisect_right(nodes, after) :] if not is_erased(n))

    def last_write(self, node: Node, before: Node) -> Node | None:
        """The last call between ``node`` and ``before`` that writes to the memory of ``node``."""
        if not self._writers:
            return None
        return max((w for w in self.writers(storages(node), node) if w < before), default=None)

    def observable(self, memory: Collection[Hashable], after: Node) -> bool:
        """Whether it matters what ``memory`` aliases: it is returned, or written later."""
        return not self._returned.isdisjoint(memory) or any(self.writers(memory, after))

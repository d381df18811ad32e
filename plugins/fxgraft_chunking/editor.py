"""Adds nodes to a graph, with their metadata, and takes symbolic sizes as plain arguments."""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fxgraft.inductor.fakes import evaluate, same_size
from fxgraft.inductor.sizes import SizeNodes
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.nodes import aten, has_effect, hint, prims, shape, updates, value, views_of

_INHERITED = ("stack_trace", "partitioner_tag", "autograd_backward", "custom", "nn_module_stack")


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._sizes = SizeNodes(graph)
        self._like: dict[str, Any] = {}

    @contextlib.contextmanager
    def before(self, node: Node, like: Node | None = None) -> Iterator[None]:
        """Insert before ``node``. New nodes get the source line and the phase of ``like``."""
        outer, meta = self._like, (like or node).meta
        self._like = {key: meta[key] for key in _INHERITED if key in meta}
        try:
            with self.graph.inserting_before(node):
                yield
        finally:
            self._like = outer

    def size(self, size: Any) -> Any:
        try:
            return self._sizes(size) if isinstance(size, torch.SymInt) else size
        except LookupError:
            raise Declined("a size depends on the data, not on the inputs' shapes") from None

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        sized: Any = map_aggregate((args, kwargs), self.size)
        node = self.graph.call_function(op, *sized)
        node.meta.update(self._like)
        evaluate(node)
        return node

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        if same_size(shape(node), sizes):
            return node
        return self.call(aten.view.default, self.contiguous(node), list(sizes))

    def contiguous(self, node: Node) -> Node:
        if _is_dense(value(node)):
            return node
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def permute(self, node: Node, dims: Sequence[int]) -> Node:
        if list(dims) == sorted(dims):
            return node
        return self.call(aten.permute.default, node, list(dims))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if value(node).dtype == dtype:
            return node
        return self.call(prims.convert_element_type.default, node, dtype)

    def full(self, sizes: Sequence[Any], fill: Any, like: Node) -> Node:
        model = value(like)
        return self.call(
            aten.full.default, list(sizes), fill, dtype=model.dtype, device=model.device
        )

    def arange(self, length: Any, device: torch.device) -> Node:
        options = {"dtype": torch.int64, "device": device, "requires_grad": False}
        return self.call(prims.iota.default, length, start=0, step=1, **options)

    def laid_out_like(self, node: Node, model: Node) -> Node:
        """``node`` with its dimensions in the memory order of ``model``, so views stay valid."""
        strides = [hint(stride) for stride in value(model).stride()]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        if _is_dense(value(node).permute(order)):
            return node
        return self.permute(self.contiguous(self.permute(node, order)), inverse(order))

    def sort(self) -> bool:
        """Restore topological order: a node that comes too early waits for its inputs."""
        nodes = list(self.graph.nodes)
        waits = {node: list(node.all_input_nodes) for node in nodes}
        effects = [node for node in nodes if has_effect(node)]
        for earlier, later in itertools.pairwise(effects):
            waits[later].append(earlier)
        # In a functional graph every read of an input means its value before any update.
        for update in updates(self.graph):
            readers = (user for view in views_of(update.all_input_nodes[0]) for user in view.users)
            waits[update] += [n for n in readers if n.op != "output" and not has_effect(n)]
        waits[nodes[-1]] = nodes[:-1]
        order = in_dependency_order(nodes, waits)
        for node in order[:-1]:
            nodes[-1].prepend(node)
        return len(order) == len(nodes)


def in_dependency_order(nodes: Sequence[Node], waits: Any = None) -> list[Node]:
    position = {node: index for index, node in enumerate(nodes)}
    waits = waits or {n: [s for s in n.all_input_nodes if s in position] for n in nodes}
    followers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node, inputs in waits.items():
        for source in inputs:
            followers[source].append(node)
    missing = {node: len(inputs) for node, inputs in waits.items()}
    ready = [position[node] for node in nodes if not missing[node]]
    order = []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for follower in followers[order[-1]]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, position[follower])
    return order


def inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(dim) for dim in range(len(order))]


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous. Unlike ``is_contiguous``, this adds no guard."""
    expected: Any = 1
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride()))):
        if not (same_size([size], [1]) or same_size([stride], [expected])):
            return False
        expected = expected * size
    return True

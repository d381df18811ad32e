"""What cutting must know of one of Dynamo's graphs: its values, its writes and its gradients."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node

from fxgraft.graph import is_call, size_key, written
from fxgraft.graph.aliasing import storages
from fxgraft.graph.sizes import SYMBOLIC
from fxgraft.graph.values import leaves, plain_parts, tensors_in


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def symbols_in(value: Any) -> list[Any]:
    """Those of a size, or of the sizes and strides of a tensor, in a stable order."""
    sizes = list(value) if isinstance(value, torch.Size) else [value]
    if isinstance(value, torch.Tensor):
        parts = (part for part in (value, *plain_parts(value)) if part.layout == torch.strided)
        sizes = [size for part in parts for size in (*part.shape, *part.stride())]
    found = (getattr(size_key(size), "free_symbols", ()) for size in sizes if _is_size(size))
    return sorted({symbol for symbols in found for symbol in symbols}, key=str)


def _is_size(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt))


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, torch.Size, *SYMBOLIC))


class Facts:
    def __init__(self, gm: GraphModule) -> None:
        self.gm, self.nodes = gm, list(gm.graph.nodes)
        self.place = {node: place for place, node in enumerate(self.nodes)}
        self.inputs: list[Node] = list(gm.graph.find_nodes(op="placeholder"))
        self.results = dict.fromkeys(gm.graph.output_node().all_input_nodes)
        self.symbols: dict[Any, Node] = {}
        """The input that gives each symbolic size."""
        for node in reversed(self.inputs):
            if isinstance(size := example(node), torch.SymInt):
                self.symbols[size_key(size)] = node
        self.memory = {node: memory_of(example(node)) for node in self.nodes}
        self.exposed = {key for node in (*self.inputs, *self.results) for key in self.memory[node]}
        """The memory that the caller can reach."""
        self.writers: dict[Hashable, list[Node]] = {}
        """For each memory that the graph writes, all the calls that may do so."""
        for node in filter(is_call, self.nodes):
            for source in (source for source in node.all_input_nodes if _may_write(node, source)):
                for key in self.memory[source]:
                    self.writers.setdefault(key, []).append(node)
        self.differentiated = self._differentiated()

    def last_use(self, node: Node) -> int:
        """By a call. The graph's output takes a result from whichever piece makes it."""
        return max((self.place[user] for user in node.users if is_call(user)), default=0)

    def last_write(self, node: Node) -> int:
        writers = (self.writers[key][-1] for key in self.memory[node] if key in self.writers)
        return max(map(self.place.__getitem__, writers), default=0)

    def _differentiated(self) -> set[Node]:
        """The values that a gradient can reach. Autograd would give zeros to any other."""
        found = {node for writers in self.writers.values() for node in writers}
        for node in reversed(self.nodes):
            is_read = node in self.results or not found.isdisjoint(node.users)
            if is_read and any(tensor.requires_grad for tensor in tensors_in(example(node))):
                found.add(node)
        return found


def memory_of(value: Any) -> set[Hashable]:
    return storages([part for tensor in tensors_in(value) for part in plain_parts(tensor)])


def _may_write(node: Node, source: Node) -> bool:
    """Dynamo has run the graph on its fake tensors, so a write has moved a version."""
    if isinstance(node.target, torch._ops.OpOverload):  # a pass may have added it since
        return source in written(node)
    if node.target is operator.getitem:
        return False
    tensors = tensors_in(example(source))
    is_kernel = isinstance(node.target, HigherOrderOperator) and "triton" in node.target.name()
    if not (tensors and (is_kernel or any(t.is_inference() or t._version for t in tensors))):
        return False
    result = example(node)
    module = getattr(node.target, "__module__", None) or "torch"
    is_torchs = module.partition(".")[0] in ("torch", "_operator", "builtins")
    is_opaque = isinstance(node.target, HigherOrderOperator) or not is_torchs
    is_returned = any(leaf is tensor for leaf in leaves(result) for tensor in tensors)
    is_op = isinstance(node.target, (torch._ops.OpOverloadPacket, torch.library.CustomOpDef))
    return is_opaque or is_op or is_returned or result is None or source in written(node)

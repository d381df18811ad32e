"""Adds nodes to a graph with their metadata, and takes symbolic sizes as plain arguments."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy, map_arg
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from fxgraft.graph.aliasing import MAY_WRITE
from fxgraft.graph.calls import attribute
from fxgraft.graph.facts import PRECOMPUTE
from fxgraft.graph.fakes import VERBATIM, BadGraph, evaluate
from fxgraft.graph.modes import MODE
from fxgraft.graph.sizes import guess_size, same_size, size_key
from fxgraft.graph.values import is_tensor, shape, value
from fxgraft.inductor.internals.nodes import emit_size, is_erased

aten, prims = torch.ops.aten, torch.ops.prims
OWN_META = {"val", "tensor_meta", "example_value", "unbacked_bindings", "eager_input_vals"}
"""What describes a node's own op or value, and so must not pass to the nodes that replace it."""
OWN_META |= {"original_aten", VERBATIM, MAY_WRITE, MODE, PRECOMPUTE}
_INHERITED = ("stack_trace", "partitioner_tag", "autograd_backward", "custom", "nn_module_stack")


class Editor:
    """Each method that returns a node adds none if the given one will do."""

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
        """A symbolic size as a node. Raises ``BadGraph`` if the inputs' shapes do not give it."""
        try:
            return self._sizes(size) if isinstance(size, torch.SymInt) else size
        except LookupError:
            raise BadGraph("a size depends on the data, not on the inputs' shapes") from None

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
        if is_dense(value(node)):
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
        options = {"dtype": value(like).dtype, "device": value(like).device}
        return self.call(aten.full.default, list(sizes), fill, **options)

    def arange(self, length: Any, device: torch.device) -> Node:
        options = {"dtype": torch.int64, "device": device, "requires_grad": False}
        return self.call(prims.iota.default, length, start=0, step=1, **options)

    def laid_out_like(self, node: Node, model: Node) -> Node:
        """``node`` with its dimensions in the memory order of ``model``, so views stay valid."""
        order, back = memory_order(value(model))
        if is_dense(value(node).permute(order)):
            return node
        return self.permute(self.contiguous(self.permute(node, order)), back)


def memory_order(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """The dimensions from the outermost in memory to the innermost, and the inverse of that."""
    order = sorted(range(tensor.dim()), key=lambda dim: -guess_size(tensor.stride(dim)))
    return order, [order.index(dim) for dim in range(tensor.dim())]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous. Unlike ``is_contiguous``, this adds no guard."""
    expected: Any = 1
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride()))):
        if not (same_size([size], [1]) or same_size([stride], [expected])):
            return False
        expected = expected * size
    return True


class SizeNodes:
    """Turns a size into an argument for a node of ``graph``, computed from the graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: dict[Any, Node] = {}

    def __call__(self, size: Any) -> int | Node:
        key = size_key(size)
        if isinstance(key, int):
            return key
        if key not in self._nodes or is_erased(self._nodes[key]):
            self._nodes[key] = self._build(key)
        return self._nodes[key]

    def _build(self, expression: Any) -> Node:
        inputs = self._graph.find_nodes(op="placeholder")
        anchor = next(node for node in self._graph.nodes if node.op != "placeholder")
        tracer = GraphAppendingTracer(self._graph)
        with self._graph.inserting_before(anchor):
            symbols = {s: Proxy(self._symbol(s, inputs), tracer) for s in expression.free_symbols}
            result = emit_size(expression, symbols)
        node = inputs[-1].next
        while node is not anchor:
            evaluate(node)
            node = node.next
        return result

    def _symbol(self, symbol: Any, inputs: list[Node]) -> Node:
        for node in inputs:
            if isinstance(value(node), torch.SymInt) and size_key(value(node)) == symbol:
                return node
        for node in filter(is_tensor, inputs):
            for dim, size in enumerate(shape(node)):
                if size_key(size) == symbol:
                    return self._graph.call_function(aten.sym_size.int, (node, dim))
        raise LookupError(f"the size {symbol} does not follow from the graph's inputs")


def inline(graph: Graph, traced: Graph, inputs: Sequence[Node]) -> Any:
    """Copy ``traced`` to the insertion point of ``graph``, and return the nodes of its result."""
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs))
    for node in traced.nodes:
        if node.op == "get_attr":
            names = (f"_replacement_constant{index}" for index in itertools.count())
            name = next(name for name in names if not hasattr(graph.owning_module, name))
            setattr(graph.owning_module, name, attribute(node))
            copies[node] = graph.create_node("get_attr", name)
        elif node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.call_function(node.target, args, kwargs)
        else:
            continue
        copies[node].meta = {key: node.meta[key] for key in OWN_META & node.meta.keys()}
    return map_arg(traced.output_node().args[0], copies.__getitem__)


def inherit_meta(new: Node, old: Node) -> None:
    """Give a node that replaces ``old`` its source line, its phase and its annotations."""
    new.meta = {key: item for key, item in old.meta.items() if key not in OWN_META} | new.meta


def copy_graph(gm: GraphModule) -> GraphModule:
    """A copy whose nodes and bodies are its own. Fake values and constants are shared."""
    graph, copies = Graph(), {}  # type: ignore[var-annotated]
    for node in gm.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source
    graph.set_codegen(gm.graph._codegen)
    copy = GraphModule(gm, graph)
    copy.meta.update(gm.meta)
    vars(copy).update({name: item for name, item in vars(gm).items() if name not in vars(copy)})
    for name, body in list(copy.named_children()):
        if isinstance(body, GraphModule):
            setattr(copy, name, copy_graph(body))
    return copy

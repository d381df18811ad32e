"""Symbolic sizes for passes: their values in the example inputs, and nodes that compute them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fxgraft.inductor.fakes import evaluate

__all__ = ["SizeNodes", "size_hint", "size_key"]


def size_hint(size: Any) -> Any:
    """The value of a size, float or bool in this compile's inputs; None if it depends on data."""
    return size.node.hint if isinstance(size, torch.types.py_sym_types) else size


def known_symbols(env: Any) -> Any:
    """The value of each symbol of a ``ShapeEnv`` that does not depend on data."""
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val


def size_key(size: Any) -> Any:
    """A hashable stand-in for a size, which compares without adding a guard."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


class SizeNodes:
    """Turns a size into an argument for a node of ``graph``, computed from the graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: dict[Any, Node] = {}

    def __call__(self, size: Any) -> int | Node:
        key = size_key(size)
        if isinstance(key, int):
            return key
        if key not in self._nodes or self._nodes[key]._erased:
            self._nodes[key] = self._build(key)
        return self._nodes[key]

    def _build(self, expression: Any) -> Node:
        inputs = self._graph.find_nodes(op="placeholder")
        anchor = next(node for node in self._graph.nodes if node.op != "placeholder")
        tracer = GraphAppendingTracer(self._graph)
        with self._graph.inserting_before(anchor):
            symbols = {s: Proxy(self._symbol(s, inputs), tracer) for s in expression.free_symbols}
            result: Any = sympy_interp(PythonReferenceAnalysis, symbols, expression)
        node = inputs[-1].next
        while node is not anchor:
            evaluate(node)
            node = node.next
        return result.node

    def _symbol(self, symbol: Any, inputs: list[Node]) -> Node:
        values = [(node, node.meta.get("val")) for node in inputs]
        for node, value in values:
            if isinstance(value, torch.SymInt) and size_key(value) == symbol:
                return node
        for node, value in values:
            for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                if size_key(size) == symbol:
                    return self._graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
        raise LookupError(f"the size {symbol} does not follow from the graph's inputs")

"""Adds calls to a graph in Dynamo's form, each with its example value."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._guards import TracingContext
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings, rebind_unbacked
from torch.fx.proxy import GraphAppendingTracer

from fxgraft.backend.expansion import call
from fxgraft.backend.pieces.facts import example
from fxgraft.graph import Mode, size_key
from fxgraft.inductor.internals.nodes import emit_size


class Emitter:
    def __init__(self) -> None:
        self.graph = Graph()
        self.labels: dict[str, Any] = {}
        """What the next calls get in their ``meta``."""
        self.cuts: list[Node] = []
        self.is_at_a_cut = False
        """Whether the next call with a value is one of the ``cuts``."""
        self._symbols: dict[Any, Proxy] = {}
        self._tracer = GraphAppendingTracer(self.graph)

    def input(self, captured: Node) -> Node:
        node = self.graph.node_copy(captured)
        node._dynamo_source = getattr(captured, "_dynamo_source", None)  # type: ignore[attr-defined]
        if isinstance(example(node), torch.SymInt):
            self._symbols[size_key(example(node))] = Proxy(node, self._tracer)
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        op = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(op, target, args, kwargs)
        node.meta = self.labels | {"example_value": call(node, *map_arg((args, kwargs), example))}
        if self.is_at_a_cut and example(node) is not None:
            self.cuts.append(node)
            self.is_at_a_cut = False
        return node

    def size(self, size: Any) -> Any:
        """An integer, or the node that computes this symbolic size or sympy expression."""
        if isinstance(expression := size_key(size), int):
            return expression
        last, node = self.graph._root.prev, emit_size(expression, self._symbols)
        while (last := last.next).op != "root":
            last.meta["example_value"] = last.target(*map_arg(last.args, example))  # type: ignore[operator]
        return node

    def learn(self, new: Node, old: Node) -> None:
        """The sizes that a call has read out of data get the symbols that ``old`` has."""
        env = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
        compute_unbacked_bindings(env, result := example(new))
        new.meta["unbacked_bindings"] = old.meta["unbacked_bindings"]
        rebind_unbacked(env, old, result)
        count = len(result) if isinstance(result, (tuple, list)) else 0
        for item in [self.call(operator.getitem, new, index) for index in range(count)] or [new]:
            is_tensor = torch.is_tensor(found := example(item))
            for dim, size in enumerate(found.shape if is_tensor else [found]):
                if getattr(key := size_key(size), "is_Symbol", False) and key not in self._symbols:
                    source = (
                        self.call(torch.ops.aten.sym_size.int, item, dim) if is_tensor else item
                    )
                    self._symbols[key] = Proxy(source, self._tracer)

    @contextlib.contextmanager
    def under(self, mode: Mode, outer: Mode) -> Iterator[None]:
        """The calls that are added inside run in this mode."""
        add, dtypes = self.graph.call_function, dict(mode.autocast)
        if mode.grad != outer.grad:
            add(torch._C._set_grad_enabled, (mode.grad,))
        scopes = [
            add(_enter_autocast, (device, dtypes.get(device), device in dtypes, False))
            for device in dtypes | dict(outer.autocast)
        ]
        with mode.entered() if mode != outer else contextlib.nullcontext():
            yield
        for scope in reversed(scopes):
            add(_exit_autocast, (scope,))
        if mode.grad != outer.grad:
            add(torch._C._set_grad_enabled, (outer.grad,))

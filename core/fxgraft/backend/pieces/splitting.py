"""Makes a graph of each stretch between two cuts. It runs by itself, under the caller's modes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fxgraft.backend.pieces.facts import Facts, example, symbols_in
from fxgraft.graph import is_call, size_key
from fxgraft.inductor.internals.modes import enters_autocast, exits_autocast, sets_grad_mode
from fxgraft.inductor.internals.nodes import emit_size

_OF_DYNAMO = ("_param_name_to_source", "_source_to_user_stacks")


@dataclass(eq=False)
class Piece:
    nodes: list[Node]
    """Its calls in the whole graph. The inputs and the outputs are that graph's nodes too."""
    graph: Graph = field(default_factory=Graph)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    copied: list[int] = field(default_factory=list)
    """The inputs that a later piece writes, and that this one may save. It is handed copies."""

    @functools.cached_property
    def floats(self) -> list[Any]:
        """The symbols of the Python floats that Dynamo passes in, in the order of their use."""
        values = (example(node) for node in self.graph.nodes)
        found = (value.node.expr for value in values if isinstance(value, torch.SymFloat))
        return [expression for expression in found if expression.is_Symbol]

    def module(self, whole: GraphModule) -> GraphModule:
        gm = GraphModule(whole, self.graph)
        gm.meta.update(whole.meta)
        vars(gm).update({name: vars(whole)[name] for name in _OF_DYNAMO if name in vars(whole)})
        return gm


def split(facts: Facts, cuts: Sequence[int]) -> list[Piece]:
    modes = _Modes()
    stretches = itertools.pairwise([0, *cuts, len(facts.nodes)])
    return [_Writer(facts, first, end).write(modes) for first, end in stretches]


class _Modes:
    """The grad mode and the autocast regions that hold at a place in the whole graph."""

    def __init__(self) -> None:
        self.outer = self.grad = torch.is_grad_enabled()
        self.regions: list[Node] = []

    def step(self, node: Node) -> None:
        if sets_grad_mode(node.target):
            self.grad = bool(node.args[0])
        elif enters_autocast(node.target):
            self.regions.append(node)
        elif exits_autocast(node.target):
            self.regions.remove(node.all_input_nodes[0])


class _Writer:
    def __init__(self, facts: Facts, first: int, end: int) -> None:
        self._facts, self._end = facts, end
        self._piece = Piece([*filter(is_call, facts.nodes[first:end])])
        self._graph = self._piece.graph
        self._local: dict[Node, Node] = {}

    def write(self, modes: _Modes) -> Piece:
        piece, graph, facts = self._piece, self._graph, self._facts
        if modes.grad != modes.outer:
            graph.call_function(torch._C._set_grad_enabled, (modes.grad,))
        for node in (*modes.regions, *piece.nodes):
            self._copy(node)
        for node in piece.nodes:
            modes.step(node)
        for region in reversed(modes.regions):
            graph.call_function(torch.amp.autocast_mode._exit_autocast, (self._local[region],))
        if modes.grad != modes.outer:
            graph.call_function(torch._C._set_grad_enabled, (modes.outer,))
        for node in piece.nodes:
            crosses = facts.last_use(node) >= self._end and torch.is_tensor(example(node))
            piece.outputs += [node] * (crosses or node in facts.results)
        graph.output(tuple(map(self._returned, piece.outputs)))
        for placeholder in reversed(graph.find_nodes(op="placeholder", sort=True)):
            next(iter(graph.nodes)).prepend(placeholder)
        return piece

    def _copy(self, node: Node) -> Node:
        self._local[node] = copy = self._graph.node_copy(node, self._get)
        return copy

    def _get(self, node: Node) -> Any:
        if node in self._local:
            return self._local[node]
        value = example(node)
        if node.op == "placeholder" or (is_call(node) and torch.is_tensor(value)):
            return self._input(node)
        if isinstance(value, torch.Size):
            return self._graph.call_function(torch.Size, ([*map(self._size, value)],))
        return self._size(value) if isinstance(value, (int, torch.SymInt)) else self._copy(node)

    def _size(self, size: Any) -> Any:
        if isinstance(expression := size_key(size), int):
            return expression
        tracer, inputs = GraphAppendingTracer(self._graph), self._facts.symbols
        symbols = {s: Proxy(self._get(inputs[s]), tracer) for s in symbols_in(size)}
        return emit_size(expression, symbols)

    def _input(self, node: Node) -> Node:
        facts, piece = self._facts, self._piece
        if torch.is_tensor(value := example(node)):  # a size may be a product of several
            for symbol in (symbol for symbol in symbols_in(value) if symbol in facts.symbols):
                self._get(facts.symbols[symbol])
        self._local[node] = local = self._graph.placeholder(node.name)
        local.meta = {"example_value": value} if is_call(node) else dict(node.meta)
        local.meta.pop("grapharg", None)  # it would keep a weak reference to the real input
        local._dynamo_source = getattr(node, "_dynamo_source", None)  # type: ignore[attr-defined]
        piece.inputs.append(node)
        if facts.last_write(node) < facts.place[piece.nodes[0]]:
            return local
        if is_call(node):
            self._local[node] = self._graph.call_method("clone", (local,))
        elif torch.is_grad_enabled():
            writers = (
                writer for key in facts.memory[node] for writer in facts.writers.get(key, ())
            )
            first = facts.place[piece.nodes[0]]
            if not any(first <= facts.place[writer] < self._end for writer in writers):
                piece.copied.append(len(piece.inputs) - 1)
        return self._local[node]

    def _returned(self, node: Node) -> Node:
        value, local = example(node), self._local[node]
        if (
            torch.is_tensor(value)
            and value.requires_grad
            and node not in self._facts.differentiated
        ):
            return self._graph.call_method("detach", (local,))
        return local

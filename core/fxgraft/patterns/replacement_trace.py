"""Traces a replacement on the values at a site, and finds out what it does to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from fxgraft.graph.aliasing import storages, written
from fxgraft.graph.fakes import blank, fake_mode_of, faking
from fxgraft.graph.modes import Mode
from fxgraft.graph.values import leaves
from fxgraft.inductor.backward_trial import try_backward
from fxgraft.inductor.recording import Untraceable, Writer, record


@dataclass
class Traced:
    graph: Graph | None
    """None if the ops do not amount to the function, which must then be called as it is."""
    inputs: list[Any]
    outputs: list[Any]
    written: set[int]
    """The positions of the inputs that it changes in place."""
    no_backward: str = ""
    saved: frozenset[Any] = frozenset()
    """The tensors that its backward needs, as ("input" or "output", position)."""


def _flat(result: Any) -> list[Any]:
    return [] if result is None else leaves(result)


def before_autograd(fn: Callable[..., Any], values: Sequence[Any], mode: Mode) -> Traced:
    with faking(fake_mode_of(values)), mode.entered():
        inputs = list(map(blank, values))
        recording = record(lambda: _flat(fn(*inputs)))
    graph = Graph()
    writer = Writer(graph)
    for index, value in enumerate(inputs):
        node = graph.placeholder(f"input{index}")
        node.meta["val"] = value
        writer.know(node)
    traced = Traced(None, inputs, recording.result, set())
    traced.written = {i for i, x in enumerate(inputs) if torch.is_tensor(x) and x._version}
    try:
        graph.output(writer.write(recording, zip(inputs, list(graph.nodes))))
        traced.graph = graph if recording.faithful else None
        traced.written |= _written(graph)
    except Untraceable:
        pass
    trial = try_backward(lambda *args: _flat(fn(*args)), values, mode, traced.written)
    saved, places = storages(list(trial.saved)), {"input": trial.inputs, "output": trial.outputs}
    traced.no_backward = trial.no_backward
    traced.saved = frozenset(
        (kind, i)
        for kind, items in places.items()
        for i, x in enumerate(items)
        if saved & storages(x)
    )
    return traced


def after_autograd(fn: Callable[..., Any], values: Sequence[Any]) -> Traced:
    from fxgraft.inductor.lowering import trace_for_inductor  # loads Inductor

    with faking(fake_mode_of(values)), torch.no_grad():
        inputs = list(map(blank, values))
        graph = trace_for_inductor(lambda *args: _flat(fn(*args)), inputs)
        if any(map(written, graph.nodes)) and not _written(graph):
            graph = trace_for_inductor(lambda *args: _flat(fn(*args)), inputs, functional=True)
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    results = leaves(graph.output_node().args)
    outputs = [getattr(result, "meta", {"val": result}).get("val") for result in results]
    return Traced(graph, inputs, outputs, _written(graph))


def _written(graph: Graph) -> set[int]:
    memory = set().union(*(storages(n) for node in graph.nodes for n in written(node)))
    inputs = graph.find_nodes(op="placeholder")
    return {index for index, node in enumerate(inputs) if memory & storages(node)}

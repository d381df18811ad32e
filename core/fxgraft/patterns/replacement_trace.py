"""Traces a replacement on the values at a site, and finds out what it does to them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph

from fxgraft.inductor.modes import Mode
from fxgraft.inductor.recording import (
    Untraceable,
    Writer,
    blank,
    fake_mode_of,
    faking,
    leaves,
    record,
    tensors_in,
)
from fxgraft.patterns.effects import storages, written_by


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
    if mode.grad and any(tensor.requires_grad for tensor in tensors_in(list(values))):
        _try_backward(fn, values, mode, traced)
    return traced


def _try_backward(
    fn: Callable[..., Any], values: Sequence[Any], mode: Mode, traced: Traced
) -> None:
    """An op with no backward would fail the whole compile, or lose gradients in silence."""
    saved: set[Any] = set()

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.update(storages(tensor))
        return tensor

    with faking(fake_mode_of(values)), enable_python_dispatcher(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sources = {
            index: blank(value).requires_grad_()
            for index, value in enumerate(values)
            if isinstance(value, torch.Tensor) and value.requires_grad
        }
        try:
            with mode.entered(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
                inputs = [
                    sources[i].clone() if i in sources else blank(v) for i, v in enumerate(values)
                ]
                outputs = _flat(fn(*inputs))
            results = [*outputs, *(inputs[index] for index in traced.written)]
            ends = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
            seeds = list(map(torch.empty_like, ends))
            grads = (
                torch.autograd.grad(ends, list(sources.values()), seeds, allow_unused=True)
                if ends
                else ()
            )
        except Exception as error:
            traced.no_backward = str(error).partition("\n")[0] or type(error).__name__
            return
    if all(grad is None for grad in grads):
        traced.no_backward = "no gradient reaches its inputs"
    places = [("input", inputs), ("output", outputs)]
    traced.saved = frozenset(
        (kind, i) for kind, items in places for i, x in enumerate(items) if saved & storages(x)
    )


def after_autograd(fn: Callable[..., Any], values: Sequence[Any]) -> Traced:
    from fxgraft.inductor.lowering import trace_for_inductor  # loads Inductor

    with faking(fake_mode_of(values)), torch.no_grad():
        inputs = list(map(blank, values))
        graph = trace_for_inductor(lambda *args: _flat(fn(*args)), inputs)
        if any(map(written_by, graph.nodes)) and not _written(graph):
            graph = trace_for_inductor(lambda *args: _flat(fn(*args)), inputs, functional=True)
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    results = leaves(graph.output_node().args)
    outputs = [getattr(result, "meta", {"val": result}).get("val") for result in results]
    return Traced(graph, inputs, outputs, _written(graph))


def _written(graph: Graph) -> set[int]:
    memory = set().union(*(storages(n) for node in graph.nodes for n in written_by(node)))
    inputs = graph.find_nodes(op="placeholder")
    return {index for index, node in enumerate(inputs) if memory & storages(node)}

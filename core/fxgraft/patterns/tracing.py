"""Traces a pattern that is written as a function: on its example, or on the values at a site."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fxgraft.errors import PluginError
from fxgraft.graph.aliasing import storages, written
from fxgraft.graph.fakes import blank, fake_mode_of, faking
from fxgraft.graph.modes import Mode
from fxgraft.graph.sizes import SYMBOLIC
from fxgraft.graph.values import leaves
from fxgraft.inductor.internals.fakes import FakeTensor, FakeTensorMode
from fxgraft.inductor.recording import Untraceable, Writer, record
from fxgraft.patterns.normal_form import spell
from fxgraft.patterns.terms import Term, Terms
from fxgraft.patterns.writes import Writes


class Trace:
    """A pattern as a graph, and the terms that a match must find."""

    def __init__(
        self, graph: Graph, inputs: dict[str, Node], results: list[Node], *, is_template: bool
    ) -> None:
        self.graph, self.inputs = graph, inputs
        self.terms = Terms(Writes(graph), spell, is_template=is_template)
        end = graph.output(results)
        self.outputs = [self.terms.read(node, end) for node in results]
        self.written = {
            name
            for name, node in inputs.items()
            if any(self.terms.writes.writers(storages(node) - {None}, node))
        }
        memory = set().union(*(storages(inputs[name]) for name in self.written))
        writers = [n for n in graph.nodes if any(storages(w) & memory for w in written(n))]
        goals = [_call_of(term) for term in self.outputs] + [self.terms.of(n) for n in writers]
        self.goals = sorted(dict.fromkeys(goals), key=lambda term: term.node, reverse=True)  # type: ignore[arg-type,return-value]
        """The results and the writes to inputs, the last first. That one is the root."""

    @functools.cached_property
    def size(self) -> int:
        return len({t for goal in self.goals for t in parts(goal) if _is_real_op(t)})


def _is_real_op(term: Any) -> bool:
    return isinstance(term, Term) and bool(term.forms) and term.forms[0].op != "cast"


def _call_of(term: Term) -> Term:
    form = term.form("written")
    return term if form is None else form.args[0]


def parts(term: Term) -> set[Any]:
    """The terms in the normal form of ``term``, and the nodes of the scalars in it."""
    found: set[Any] = {term}
    pending = [term]
    while pending:
        for form in pending.pop().forms[:1]:
            for leaf in leaves(form.args):
                leaf = getattr(leaf, "of", leaf) if not isinstance(leaf, int) else leaf
                if isinstance(leaf, (Term, Node)) and leaf not in found:
                    found.add(leaf)
                    pending += [leaf] if isinstance(leaf, Term) else []
    return found


def _graph_of(
    fn: Callable[..., Any], values: dict[str, Any], mode: Mode
) -> tuple[Graph, dict[str, Node], list[Node]]:
    graph = Graph()
    writer = Writer(graph, runnable=False)
    with faking(fake_mode_of(values.values())), mode.entered():
        values = {name: blank(value) for name, value in values.items()}
        recording = record(lambda: fn(*values.values()))
    if not recording.faithful:
        raise Untraceable("it uses an autograd.Function, or switches grad mode or autocast")
    inputs = {}
    for name, value in values.items():
        if isinstance(value, (torch.Tensor, *SYMBOLIC)):
            inputs[name] = graph.placeholder(name)
            inputs[name].meta["val"] = value
    result = writer.write(recording, [(values[name], node) for name, node in inputs.items()])
    results = [] if result is None else leaves(result)
    if not all(isinstance(item, Node) for item in results):
        raise Untraceable("it must return a tensor, a tuple of tensors or None")
    return graph, inputs, results


def trace(fn: Callable[..., Any], values: dict[str, Any], mode: Mode) -> Trace:
    return Trace(*_graph_of(fn, values, mode), is_template=False)


def example_values(fn: Callable[..., Any], example: Any) -> dict[str, Any]:
    """The example as fake tensors, by the names of the pattern's parameters."""
    with (mode := FakeTensorMode(allow_non_fake_inputs=True)):
        given = example() if callable(example) else example
    given = given if isinstance(given, (list, tuple)) else (given,)
    try:
        names = list(inspect.signature(fn).bind(*given).arguments)
    except ValueError:  # a built-in function has no signature
        names = []
    except TypeError as error:
        raise PluginError(f"its example does not fit its parameters: {error}") from None
    if len(names) != len(given):
        names = [f"input{index}" for index in range(len(given))]
    if any(isinstance(v, (list, tuple)) and any(map(torch.is_tensor, leaves(v))) for v in given):
        raise PluginError("its example holds a list of tensors. Give each its own parameter.")
    is_real = [isinstance(v, torch.Tensor) and not isinstance(v, FakeTensor) for v in given]
    fakes = [mode.from_tensor(v) if real else v for v, real in zip(given, is_real)]
    return dict(zip(names, fakes))


def template(fn: Callable[..., Any], values: dict[str, Any]) -> Trace:
    """Trace on the example, with a placeholder that has no value for each of its numbers."""
    graph, inputs, results = _graph_of(fn, values, Mode(grad=True))
    calls = [node for node in graph.nodes if node.op != "placeholder"]
    originals = [leaves((node.args, node.kwargs)) for node in calls]
    for name, value in values.items():
        if type(value) in (int, float):
            with graph.inserting_after():
                inputs[name] = graph.placeholder(name)
            _insert_variable(inputs[name], calls, _places(fn, values, name, originals))
    return Trace(graph, inputs, results, is_template=True)


def _places(
    fn: Callable[..., Any], values: dict[str, Any], name: str, originals: list[list[Any]]
) -> Sequence[Sequence[bool]]:
    """Which arguments are the number ``name``: those that follow it when it is changed.

    Comparing values alone would take the 2 of ``x.pow(2)`` for a parameter that happens to be 2.
    """
    value = values[name]
    for other in (value + 1, value - 1) if type(value) is int else (value * 0.75 + 0.001,):
        try:
            graph, _, _ = _graph_of(fn, values | {name: other}, Mode(grad=True))
        except Exception:
            continue
        changed = [leaves((n.args, n.kwargs)) for n in graph.nodes if n.op != "placeholder"]
        if list(map(len, changed)) == list(map(len, originals)):
            pairs = [zip(old, new) for old, new in zip(originals, changed)]
            return [[_is(a, value) and _is(b, other) for a, b in call] for call in pairs]
    return [[_is(leaf, value) for leaf in call] for call in originals]


def _is(leaf: Any, value: Any) -> bool:
    return type(leaf) in (int, float) and leaf == value


def _insert_variable(variable: Node, calls: list[Node], places: Sequence[Sequence[bool]]) -> None:
    for node, flags in zip(calls, places):
        marks = iter(flags)
        node.args, node.kwargs = map_aggregate(
            (node.args, node.kwargs),
            lambda leaf, marks=marks: variable if next(marks) else leaf,  # type: ignore[misc]
        )

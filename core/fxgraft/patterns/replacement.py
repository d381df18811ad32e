"""The answer to ``match_pattern`` that puts other ATen ops in the place of a match."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxgraft.errors import PluginError
from fxgraft.graph.aliasing import MAY_WRITE, storages
from fxgraft.graph.editor import inline, memory_order
from fxgraft.graph.fakes import VERBATIM, evaluate, interchangeable
from fxgraft.graph.modes import Mode, mode_of
from fxgraft.graph.sizes import same_size
from fxgraft.graph.values import leaves, nodes_in, summary, tensors_in
from fxgraft.inductor.backward_trial import BrokenBackward
from fxgraft.inductor.recording import signature
from fxgraft.patterns import replacement_trace
from fxgraft.patterns.match import REFUSED, Miss
from fxgraft.patterns.placement import Placement, place
from fxgraft.patterns.replacement_trace import Traced
from fxgraft.patterns.rewrites import Rewrite
from fxgraft.patterns.search import Search
from fxgraft.patterns.terms import in_graph

aten = torch.ops.aten


class Replacement(Rewrite):
    """Puts the ATen ops of ``function(*captures)`` in the place of the match."""

    _traced: Traced

    def _prepare(self, search: Search) -> Miss | None:
        if self._placement is not None:
            return None
        placement = place(self.match, search.writes, unpack=True)
        if isinstance(placement, Miss):
            return placement
        self._traced = self._trace(placement.inputs, search)
        self._validate(placement)
        if reason := self._obstacle(placement, search):
            return Miss(reason, self.match.node, REFUSED)
        self._placement = placement
        return None

    def _of_inputs(self, inputs: list[Node]) -> Callable[..., Any]:
        """The function, taking the nodes among the captures once each, and nothing else."""
        function, positions = self.function, {node: index for index, node in enumerate(inputs)}

        def as_input(node: Node) -> Any:
            return _Input(positions[in_graph(node)], node in positions)

        arguments = map_arg(self._arguments(), as_input)

        def replacement(*values: Any) -> Any:
            args, kwargs = _fill(arguments, values)
            return function(*args, **kwargs)

        return replacement

    def _trace(self, inputs: list[Node], search: Search) -> Traced:
        mode = mode_of(self.match.node)
        arguments = self._arguments()
        sharing = tuple((inputs.index(in_graph(n)), n in inputs) for n in nodes_in(arguments))
        key = (self.function, mode, sharing, signature(arguments))
        if key not in search.traces:
            fn, values = self._of_inputs(inputs), [node.meta["val"] for node in inputs]
            try:
                if search.stage == "pre_grad":
                    traced = replacement_trace.before_autograd(fn, values, mode or Mode(False))
                else:
                    traced = replacement_trace.after_autograd(fn, values)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                if isinstance(error, BrokenBackward):
                    raise PluginError(f"the replacement of {self.name!r}: {reason}") from error
                raise PluginError(
                    f"the replacement of {self.name!r} raised {type(error).__name__} on "
                    f"{summary(values)}: {reason}"
                ) from error
            search.traces[key] = traced
        return search.traces[key]

    def _validate(self, placement: Placement) -> None:
        traced, label = self._traced, f"the replacement of {self.name!r}"
        if len(traced.outputs) != len(placement.outputs):
            counts = f"{len(traced.outputs)} values in place of {len(placement.outputs)}"
            raise PluginError(f"{label} returns {counts}")
        for new, (old, uses) in zip(traced.outputs, placement.outputs):
            if (uses or new is not None) and not interchangeable(old, new):
                raise PluginError(f"{label} returns {summary(new)} in place of {summary(old)}")
            for given, node in zip(traced.inputs, placement.inputs):
                is_view = new is not given and storages(new) & storages(given)
                if is_view and not storages(old) & storages(node):
                    raise PluginError(
                        f"{label} returns a view that aliases an input, where the original makes "
                        "a new tensor. Clone it."
                    )
        written = {placement.inputs[index] for index in traced.written}
        if written - placement.written:
            raise PluginError(f"{label} changes an input in place that the original leaves alone")
        if placement.written - written and self.match._outputs is not None:
            aliases = set().union(*map(storages, written))
            if any(not aliases & storages(node) for node in placement.written):
                raise PluginError(f"{label} leaves an input alone that the original changes")

    def _obstacle(self, placement: Placement, search: Search) -> str | None:
        traced, writes, last = self._traced, search.writes, self.match.nodes[-1]
        olds = [output.value for output in placement.outputs]
        if placement.written - {placement.inputs[index] for index in traced.written}:
            return "the model changes an input in place; the replacement does not"
        for new, old in zip(traced.outputs, olds):
            for given, node in zip(traced.inputs, placement.inputs):
                shared = storages(old) & storages(node)
                if (
                    shared
                    and not storages(new) & storages(given)
                    and writes.observable(shared, last)
                ):
                    return "the result is a view of an input, which the replacement's is not"
        if any(tensor.requires_grad for tensor in tensors_in(olds)):
            if traced.no_backward:
                return f"the replacement has no backward: {traced.no_backward}"
            tensors = {"input": placement.inputs, "output": olds}
            for kind, index in traced.saved:
                if any(writes.writers(storages(tensors[kind][index]), last)):
                    return f"its backward needs an {kind} that the model later changes in place"
        return None

    def _insert(self, placement: Placement, search: Search) -> list[Any]:
        graph, traced = search.graph, self._traced
        if traced.graph is None:
            results = self._call_whole(graph, placement.inputs)
        else:
            results = leaves(inline(graph, traced.graph, placement.inputs))
        for index, (result, (old, uses)) in enumerate(zip(results, placement.outputs)):
            if not (uses and isinstance(old, torch.Tensor)):
                continue
            value = result.meta["val"]
            if result in placement.inputs or result in results[:index]:
                ours, theirs = storages(old), storages(result)
                is_shared = result not in placement.inputs or not ours & theirs
                if is_shared and search.writes.observable(ours | theirs, placement.before.prev):
                    results[index] = _add(graph, aten.clone.default, result)
            if search.stage == "pre_grad" and not _same_strides(value, old):
                results[index] = _restride(graph, results[index], old)
        return results

    def _call_whole(self, graph: Graph, inputs: list[Node]) -> list[Any]:
        """AOTAutograd will trace the function itself, with its own backward."""
        function = self._of_inputs(inputs)

        def replacement(*values: Any) -> list[Any]:
            return leaves(function(*values))

        node = graph.call_function(replacement, tuple(inputs))
        node.meta["val"] = self._traced.outputs
        node.meta[VERBATIM] = summary([source.meta["val"] for source in inputs])
        node.meta[MAY_WRITE] = bool(self._traced.written)
        return [_add(graph, operator.getitem, node, i) for i in range(len(self._traced.outputs))]


@dataclass(frozen=True)
class _Input:
    position: int
    is_direct: bool
    """Otherwise the function is given that input's transpose."""


def _fill(value: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(value, _Input):
        return inputs[value.position] if value.is_direct else inputs[value.position].t()
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_fill(item, inputs) for item in value)
    if isinstance(value, dict):
        return {key: _fill(item, inputs) for key, item in value.items()}
    return value


def _add(graph: Graph, op: Any, *args: Any) -> Node:
    node = graph.call_function(op, args)
    evaluate(node)
    return node


def _same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.layout != torch.strided or b.layout != torch.strided:
        return True
    dims = [dim for dim, size in enumerate(a.shape) if not statically_known_true(size == 1)]
    return same_size(*([t.stride(dim) for dim in dims] for t in (a, b)))


def _restride(graph: Graph, node: Node, like: torch.Tensor) -> Node:
    """Lay the result out as the original's was: a ``view`` further on may depend on that."""
    order, back = memory_order(like)
    dense = _add(graph, aten.contiguous.default, _add(graph, aten.permute.default, node, order))
    return _add(graph, aten.permute.default, dense, back)

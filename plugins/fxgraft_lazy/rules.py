"""Asks the plugins whether a custom op works row by row, and so may wait.

A custom op may draw random numbers or keep a state, and say nothing of it. An answer to
``propagate_chunk`` rules that out: the op gives the same on slices as on the whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

import fxgraft
from fxgraft import graph
from fxgraft_lazy import internals, layouts
from fxgraft_lazy.layouts import Layout, Operand
from fxgraft_lazy.record import Unrecordable, Value, instances, is_constant, replaced


class Rows(NamedTuple):
    """Where one dimension of the rows is in a call."""

    operands: Mapping[int, int]
    """Its dimension in each operand that has it, by the operand's position among the tensors."""
    results: tuple[Any, ...]
    """Its dimension in each result, or how that result joins."""


class _Call(NamedTuple):
    op: internals.Op
    arguments: Any
    """Frozen, with an ``Operand`` for each tensor."""
    operands: tuple[Layout, ...]


class Rules:
    """The plugins of the compile that a head was taken from. ``ask`` is that of its ``ctx``."""

    def __init__(self, ask: Callable[..., fxgraft.Answer | None]) -> None:
        self._ask = ask
        # The caches are for one step, as sizes may never recur.
        self._rows = functools.lru_cache(maxsize=32)(self._rows_of_call)
        self._scales = functools.lru_cache(maxsize=32)(self._scales_call)

    def splits(self, node: Node, lazy: Sequence[Node], width: int | None) -> list[fxgraft.Split]:
        """An answer for each dimension that holds rows. Raises Unrecordable, with the reason.

        ``lazy`` are the inputs with the rows. ``width`` is that of the logits, or None if those
        inputs are summaries of the logits.
        """
        if graph.effect_of(node) != graph.Effect.OPAQUE or node.is_impure():
            raise Unrecordable("it is random, writes to an operand or has another effect")
        if graph.is_view(node):
            raise Unrecordable("it returns a view")
        first = max(lazy, key=graph.numel)
        dims = _row_dims(graph.value(first), width)
        alike = [source for source in lazy if _has_rows_of(source, first, dims)]
        return [self._split(node, dict.fromkeys(alike, dim)) for dim in dims]

    def rows(self, op: internals.Op, args: Any, kwargs: Any, width: int) -> list[Rows]:
        """``splits`` for a call on values of the record, and on real tensors."""
        call, tensors = _call_of(op, args, kwargs)
        lazy = {index: item for index, item in enumerate(tensors) if isinstance(item, Value)}
        wide = tuple(index for index, value in lazy.items() if value.is_wide)
        with internals.plain_torch():
            return self._rows(call, wide or tuple(lazy), width if wide else None)

    def scales(self, op: internals.Op, args: Any, kwargs: Any, operand: Value) -> bool:
        """Whether any factor of this operand, zero too, is a factor of the result."""
        call, tensors = _call_of(op, args, kwargs)
        with internals.plain_torch():
            return self._scales(call, tensors.index(operand))

    def _rows_of_call(self, call: _Call, lazy: Sequence[int], width: int | None) -> list[Rows]:
        node, inputs = _node_of(call)
        return [
            Rows(
                {
                    i: split.inputs[source]
                    for i, source in enumerate(inputs)
                    if source in split.inputs
                },
                split.output if isinstance(split.output, tuple) else (split.output,),
            )
            for split in self.splits(node, [inputs[index] for index in lazy], width)
        ]

    def _scales_call(self, call: _Call, position: int) -> bool:
        (node, inputs), scale = _node_of(call), fxgraft.Scale("gradient")
        answer = self._ask(
            "propagate_scale", quiet=True, node=node, scales={inputs[position]: scale}
        )
        return answer is not None and answer.value == scale

    def _split(self, node: Node, splits: Mapping[Node, int]) -> fxgraft.Split:
        """Its ``inputs`` are all that are sliced."""
        answer = self._ask("propagate_chunk", quiet=True, node=node, splits=splits)
        if answer is None:
            raise Unrecordable("no plugin answers propagate_chunk for it")
        if isinstance(answer.value, fxgraft.Refuse):
            reason = answer.value.reason
            raise Unrecordable(f"plugin {answer.plugin!r} refuses to split it by rows ({reason})")
        return fxgraft.Split(answer.value.output, {**answer.value.inputs, **splits})


def _row_dims(tensor: torch.Tensor, width: int | None) -> list[int]:
    """All but the columns, which are as many as the logits have or else lie closest in memory."""
    sizes, steps = (list(map(graph.guess_size, both)) for both in (tensor.shape, tensor.stride()))
    dims = [dim for dim, size in enumerate(sizes) if size > 1]
    if width is None:
        dims = dims[:1]
    elif dims:
        dims.remove(min(dims, key=lambda dim: (sizes[dim] != width, not steps[dim], steps[dim])))
    if not dims:
        raise Unrecordable("its operand has only one row")
    return dims


def _has_rows_of(node: Node, other: Node, dims: Sequence[int]) -> bool:
    ours, theirs = graph.shape(node), graph.shape(other)
    return len(ours) == len(theirs) and all(graph.same_size([ours[d]], [theirs[d]]) for d in dims)


def _call_of(op: internals.Op, args: Any, kwargs: Any) -> tuple[_Call, list[Any]]:
    """Also returns its tensors, in the order of their positions."""
    kinds = (Value, torch.Tensor)
    tensors = instances(kinds, (args, kwargs))
    if not is_constant((args, kwargs), kinds):
        raise Unrecordable("one of its arguments is an object")
    operands = {id(item): Operand(position) for position, item in enumerate(tensors)}
    args, kwargs = replaced(kinds, lambda item: operands[id(item)], (tuple(args), kwargs))
    found = (item.layout if isinstance(item, Value) else Layout.of(item) for item in tensors)
    return _Call(op, layouts.frozen((args, tuple(kwargs.items()))), tuple(found)), tensors


def _node_of(call: _Call) -> tuple[Node, list[Node]]:
    """The call and its tensors as nodes with fake values, which is how a rule takes them."""
    holder = Graph()
    inputs = [holder.placeholder(f"operand{index}") for index in range(len(call.operands))]
    args, kwargs = layouts.thawed(call.arguments, inputs)
    node = holder.call_function(call.op, args, dict(kwargs))
    try:
        with internals.faking():
            for source, layout in zip(inputs, call.operands):
                source.meta["val"] = layouts.fake(layout)
            args, kwargs = replaced(Node, graph.value, (args, dict(kwargs)))
            node.meta["val"] = call.op(*args, **kwargs)
    except Exception as error:
        raise Unrecordable(f"it raises {type(error).__name__} on fake tensors") from error
    return node, inputs

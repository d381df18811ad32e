"""Finds the logits among a graph's outputs, and the calls that make them from small values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

import fxgraft
from fxgraft import graph
from fxgraft_lazy import internals
from fxgraft_lazy.handles import pending
from fxgraft_lazy.record import SHRINK, Unrecordable, replaced
from fxgraft_lazy.rules import Rules
from fxgraft_lazy.sharded_heads import find_sharded_head
from fxgraft_lazy.tensor import start

aten = torch.ops.aten
_MATMULS = {aten.linear: 0, aten.matmul: 0, aten.mm: 0, aten.addmm: 1}
"""Each with the position of the operand that holds the rows."""
_CASTS = (aten.to, aten._to_copy)
_MIN_BYTES = 32 << 20
_WIDER = 4
"""An MLP widens its rows by up to this much. Its result goes on into another matmul."""
_DYNAMIC_ROWS = 4096
"""A graph with a symbolic row count also serves later, larger batches."""


class _Place:
    """The position of a value among the parts and the results of the steps."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Step(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    mode: graph.Mode
    is_matmul: bool


def find_head(gm: GraphModule, ctx: fxgraft.Context) -> fxgraft.Outputs | None:
    least = _MIN_BYTES if ctx.options.min_bytes is None else ctx.options.min_bytes
    outputs: Sequence[Any] = gm.graph.output_node().args[0]  # type: ignore[assignment]
    made_from = _large_values(gm, least)
    head: dict[Node, None] = {}
    rules = Rules(ctx.ask)
    for matmuls, group in _groups([node for node in outputs if node in made_from], made_from):
        nodes = graph.closure(group, lambda n: (s for s in n.all_input_nodes if s in made_from))
        if reason := _obstacle(gm, nodes, matmuls, rules):
            ctx.remark("declined", f"the logits are stored: {reason}", matmuls[0])
            continue
        head |= nodes | {n: None for n in _casts_of_inputs(matmuls) if n not in outputs}
        size = graph.nbytes(matmuls[0])
        logits = f"the logits {list(graph.shape(matmuls[0]))} of {size / 2**20:.1f} MiB"
        ctx.remark("applied", f"returns {logits} as a lazy tensor", matmuls[0], bytes=size)
    # The record is compiled like this graph, but it holds none of the user's patterns.
    options = ctx.compile_options
    options |= {"disable": (*options["disable"], "lazy"), "require_patterns": ()}
    if not head:
        linear = partial(_linear, options, rules, least)
        return find_sharded_head(gm, ctx, partial(_are_logits, least=least), linear)
    calls = sorted(head)
    parts = list(dict.fromkeys(s for node in calls for s in node.all_input_nodes if s not in head))
    places = {node: _Place(index) for index, node in enumerate((*parts, *calls))}
    steps = [
        _Step(n.target, *map_arg((n.args, n.kwargs), places.get), graph.mode_of(n), _is_matmul(n))  # type: ignore[arg-type,call-arg]
        for n in calls
    ]
    positions = [index for index, node in enumerate(outputs) if node in head]
    results = [places[outputs[index]].index for index in positions]
    return fxgraft.Outputs(
        positions, parts, lambda *parts: _build(steps, results, options, rules, least, parts)
    )


def _casts_of_inputs(matmuls: Sequence[Node]) -> dict[Node, None]:
    """Autocast's copy of a weight would be an output of the graph, with a gradient of zeros."""
    operands = (operand for matmul in matmuls for operand in matmul.all_input_nodes)
    return {
        cast: None
        for cast in operands
        if graph.packet(cast) in _CASTS and _is_unwritten_input(cast.all_input_nodes[0])
    }


def _is_unwritten_input(node: Node) -> bool:
    readers = (user for view in graph.views_of(node) for user in view.users)
    return node.op == "placeholder" and not any(map(graph.written, readers))


def _build(
    steps: Sequence[_Step],
    results: Sequence[int],
    options: Mapping[str, Any],
    rules: Rules,
    least: int,
    parts: Sequence[Any],
) -> list[Any]:
    values, own = list(parts), set[int]()
    for step in steps:
        args, kwargs = replaced(_Place, lambda place: values[place.index], (step.args, step.kwargs))
        with step.mode.entered():
            if (
                step.is_matmul
                and not pending(args)
                and (shape := _worthy_shape(step.op, args, least))
            ):
                values.append(start(options, rules, shape, step.op, args, kwargs, own))
            else:
                values.append(step.op(*args, **kwargs))  # which records, if an operand is lazy
        if getattr(step.op, "overloadpacket", None) in _CASTS and values[-1].dtype != args[0].dtype:
            own.add(id(values[-1]))
    return [values[index] for index in results]


def _linear(options: Mapping[str, Any], rules: Rules, least: int, *args: Any) -> torch.Tensor:
    if shape := _worthy_shape(aten.linear.default, args, least):
        return start(options, rules, shape, aten.linear.default, args, {})
    return aten.linear.default(*args)


def _worthy_shape(matmul: Any, args: Sequence[Any], least: int) -> tuple[int, ...] | None:
    """That of this call's logits. None if they are small, as those of one new token are."""
    position = _MATMULS[matmul.overloadpacket]
    hidden, weight = args[position : position + 2]
    shape = (*hidden.shape[:-1], weight.numel() // max(hidden.shape[-1], 1))
    count = math.prod(shape)
    is_large = count * max(4, hidden.itemsize) >= least and count > hidden.numel() + weight.numel()
    return shape if is_large else None


def _is_matmul(node: Node) -> bool:
    return graph.packet(node) in _MATMULS


def _is_op(node: Node) -> bool:
    return internals.has_schema(node.target)


def _makes_logits(node: Node, least: int) -> bool:
    if not _is_matmul(node) or graph.value(node).dim() < 2:
        return False
    position = _MATMULS[graph.packet(node)]
    hidden, weight = map(graph.value, node.args[position : position + 2])
    return weight.dim() == 2 and _are_logits(hidden, graph.value(node), least)


def _are_logits(hidden: torch.Tensor, product: torch.Tensor, least: int) -> bool:
    *leading, width = product.shape
    rows = graph.guess_size(math.prod(leading))
    if not isinstance(graph.size_key(math.prod(leading)), int):
        rows = max(rows, _DYNAMIC_ROWS)
    is_wide = graph.guess_size(width) > _WIDER * graph.guess_size(hidden.shape[-1])
    return is_wide and rows * graph.guess_size(width) * max(4, hidden.itemsize) >= least


def _large_values(gm: GraphModule, least: int) -> dict[Node, dict[Node, None]]:
    """The logits and the large values that are cheaply made from them, each with its matmuls."""
    made_from: dict[Node, dict[Node, None]] = {}
    for node in gm.graph.nodes:
        matmuls = {m: None for source in node.all_input_nodes for m in made_from.get(source, ())}
        if not matmuls and _makes_logits(node, least):
            made_from[node] = {node: None}
        elif matmuls and graph.tensors(node) and _is_op(graph.unpacked(node) or node):
            is_large = graph.numel(node) * SHRINK > graph.numel(next(iter(matmuls)))
            is_cheap = not (_is_matmul(node) or graph.flops(node))
            if (graph.aliased(node) in made_from or is_large) and is_cheap:
                made_from[node] = matmuls
    return made_from


def _groups(
    outputs: Sequence[Node], made_from: Mapping[Node, Mapping[Node, None]]
) -> list[tuple[list[Node], list[Node]]]:
    """Matmuls with their outputs. Those that share one may share memory, so they go together."""
    groups: list[tuple[list[Node], list[Node]]] = []
    for node in outputs:
        joined = [group for group in groups if not made_from[node].keys().isdisjoint(group[0])]
        matmuls = {*made_from[node], *(matmul for group in joined for matmul in group[0])}
        members = [node, *(member for group in joined for member in group[1])]
        groups = [group for group in groups if group not in joined] + [(sorted(matmuls), members)]
    return groups


def _obstacle(
    gm: GraphModule, head: Mapping[Node, None], matmuls: Sequence[Node], rules: Rules
) -> str | None:
    """Why the head cannot run after the graph, or why that would save nothing."""
    parts = {source for node in head for source in node.all_input_nodes if source not in head}
    owner = graph.owners(gm.graph.nodes)
    memory, first = {owner[node] for node in head}, min(head)
    read = memory | {owner[part] for part in parts}
    for node in head:
        effect = graph.effect_of(node) & ~graph.Effect.WRITES
        if graph.is_custom_op(node.target):
            lazy = [source for source in node.all_input_nodes if source in head]
            try:
                rules.splits(node, lazy, graph.guess_size(graph.shape(matmuls[0])[-1]))
            except Unrecordable as why:
                return f"{node.target} cannot be put off, because {why}"
            effect &= ~graph.Effect.OPAQUE
        if effect or graph.learns_a_size(node):
            return f"{node.target} cannot be put off"
    for node in gm.graph.nodes:
        changed = {owner[target] for target in graph.written(node)}
        is_own = node in head and changed <= memory
        if node > first and not is_own and not changed.isdisjoint(read):
            return f"{node.name} may change them or an operand in place"
    for output in gm.graph.output_node().all_input_nodes:
        if output not in head and owner[output] in memory:
            return f"the output {output.name} shares their memory"
    is_static = all(isinstance(graph.size_key(size), int) for size in graph.shape(matmuls[0]))
    if is_static and sum(map(graph.numel, parts)) >= graph.numel(matmuls[0]):
        return "a copy of their operands would be no smaller"
    return None

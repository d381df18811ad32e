"""Describes all that decides what a piece computes, so that those that are alike can share code."""

from __future__ import annotations

import enum
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fxgraft.backend.handover import Handover
from fxgraft.backend.pieces.facts import Facts, example
from fxgraft.backend.pieces.splitting import Piece
from fxgraft.graph import is_call, source_of

_PLAIN = (type(None), bool, int, float, complex, bytes, type(...), enum.Enum, range, type)
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_LEARNED_SIZE = re.compile(r"\bu\d+\b|(?<=on node ')\w+")


def likeness(piece: Piece, facts: Facts) -> Hashable:
    numbers: dict[Hashable, int] = {}
    inputs = [
        (
            _of_value(example(node)),
            requires_grad(node, facts),
            node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"),
            sorted(numbers.setdefault(key, len(numbers)) for key in facts.memory[node]),
        )
        for node in piece.inputs
    ]
    return repr(inputs), *_of_graph(piece.graph, facts.gm)


def handover_of(twins: Sequence[Piece], facts: Facts) -> Handover:
    """What holds for each of these pieces, which are alike."""

    def is_common(node: Node, own: set[Node]) -> bool:
        has_other_readers = any(is_call(user) and user not in own for user in node.users)
        return has_other_readers and _is_private(node, facts) and not requires_grad(node, facts)

    def flags(piece: Piece) -> Iterator[list[bool]]:
        own = set(piece.nodes)
        yield [_is_private(node, facts) for node in piece.inputs]
        yield [_is_private(node, facts) for node in piece.outputs]
        yield [is_common(node, own) for node in piece.inputs]

    of_all = (map(all, zip(*each)) for each in zip(*map(flags, twins)))
    return Handover(*(tuple(i for i, holds in enumerate(each) if holds) for each in of_all))


def _is_private(node: Node, facts: Facts) -> bool:
    """Whether no caller can reach this value, which then only passes from piece to piece."""
    return is_call(node) and facts.exposed.isdisjoint(facts.memory[node])


def requires_grad(node: Node, facts: Facts) -> bool:
    """Whether a piece is handed it as a tensor that does."""
    is_detached = is_call(node) and node not in facts.differentiated
    return getattr(example(node), "requires_grad", False) and not is_detached


def _of_value(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return str(value)
    kind = (type(value), isinstance(value, torch.nn.Parameter), value.dtype, value.device)
    if is_traceable_wrapper_subclass(value):
        names, context = value.__tensor_flatten__()
        inner = [(name, _of_value(getattr(value, name))) for name in names]
        return kind, value.shape, inner, context
    strides = value.stride() if value.layout == torch.strided else id(value)
    return kind, value.shape, strides, value.is_conj(), value.is_neg(), value.is_inference()


def _of_graph(graph: Graph, owner: GraphModule) -> Iterator[Hashable]:
    places = {node: place for place, node in enumerate(graph.nodes)}

    def of_argument(argument: Any) -> Any:
        if isinstance(argument, Node):
            return places[argument]
        if isinstance(argument, dict):
            return dict, *((of_argument(key), of_argument(item)) for key, item in argument.items())
        if isinstance(argument, (list, tuple)):
            return type(argument), *map(of_argument, argument)
        if isinstance(argument, slice):
            return slice, of_argument((argument.start, argument.stop, argument.step))
        if isinstance(argument, str):  # an assertion's message names its symbol and its node
            return _LEARNED_SIZE.sub("", argument) if "Runtime assertion" in argument else argument
        # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
        return (type(argument), repr(argument) if isinstance(argument, _PLAIN) else id(argument))

    for node in graph.nodes:
        target: Hashable = node.op if node.op == "placeholder" else node.target
        if node.op in ("get_attr", "call_module"):
            member = torch.fx.graph_module._get_attr(owner, str(node.target))
            is_body = isinstance(member, GraphModule)
            target = tuple(_of_graph(member.graph, member)) if is_body else id(member)
        yield node.op, target, of_argument((node.args, node.kwargs)), _labels(node)


def _labels(node: Node) -> Hashable:
    """What a pass may pick a node by, less its module's name, and a float that is fixed by now."""
    if not is_call(node):
        return None
    classes = [kind for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    value = example(node)
    is_fixed = isinstance(value, torch.SymFloat) and value.node.expr.is_number
    return repr((node.meta.get("custom"), classes, source_of(node), is_fixed and str(value)))

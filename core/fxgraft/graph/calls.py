"""Reads a call by its op's schema, so that keywords and omitted defaults make no difference."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from fxgraft.graph.values import nodes_in
from fxgraft.inductor.internals.ops import HigherOrderOperator, OpOverload, schema_of

REQUIRED = object()
# A schema holds these defaults as the integers of C++ enums.
_ENUMS: dict[str, dict[int, Any]] = {
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "ScalarType": {4: torch.int64},
}


class Parameters(NamedTuple):
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    written: tuple[str, ...]
    """The names of those that the op writes to."""
    has_out: bool


@functools.cache
def parameters(op: OpOverload) -> Parameters:
    declared = schema_of(op).arguments
    return Parameters(
        tuple(argument.name for argument in declared),
        tuple(map(_default, declared)),
        tuple(a.name for a in declared if a.alias_info is not None and a.alias_info.is_write),
        any(argument.is_out for argument in declared),
    )


def _default(argument: Any) -> Any:
    if not argument.has_default_value():
        return REQUIRED
    value = argument.default_value
    for kind, members in _ENUMS.items():
        if kind in str(argument.real_type):
            return members.get(value, value)
    return value


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Every argument in the schema's order. One that is missing is ``REQUIRED``."""
    names, defaults, _, _ = parameters(op)
    given = len(args)
    if not kwargs:
        return (*args, *defaults[given:])
    return (*args, *(kwargs.get(n, d) for n, d in zip(names[given:], defaults[given:])))


class Invocation(NamedTuple):
    target: Any
    """None unless the node calls a function."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def named(self) -> dict[str, Any]:
        if not isinstance(self.target, OpOverload):
            return {}
        return dict(zip(parameters(self.target).names, bind(*self)))


def invocation(node: Node) -> Invocation:
    """The node's call, looking through the ``control_deps`` that torch wraps a pinned node in."""
    call = Invocation(node.target if node.op == "call_function" else None, node.args, node.kwargs)
    while isinstance(call.target, HigherOrderOperator) and call.target.name() == "control_deps":
        body = attribute(call.args[1]).graph
        inner = [n for n in body.nodes if n.op == "call_function"]
        if len(inner) != 1 or body.output_node().args[0] is not inner[0]:
            break
        outer = dict(zip(body.find_nodes(op="placeholder"), call.args[2:]))
        args, kwargs = map_arg((inner[0].args, inner[0].kwargs), outer.get)
        call = Invocation(inner[0].target, args, kwargs)
    return call


def attribute(node: Node) -> Any:
    """What a ``get_attr`` or a ``call_module`` names."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by their names in its schema, defaults included. Empty for other nodes."""
    return invocation(node).named()


def operands(node: Node) -> list[Node]:
    """The node's inputs, less those that only pin it behind other nodes."""
    call = invocation(node)
    if call.args is node.args:
        return node.all_input_nodes
    return list(dict.fromkeys(nodes_in((call.args, call.kwargs))))


def packet(argument: Any) -> Any:
    """The op that a node calls, without its overload: ``aten.add``. None for anything else."""
    if not isinstance(argument, Node) or argument.op != "call_function":
        return None
    return getattr(argument.target, "overloadpacket", argument.target)


def op_name(target: Any) -> str:
    """A short name: "mean" for ``aten.mean.dim`` and ``torch.mean``, or "acme.norm"."""
    if isinstance(target, OpOverload):
        return _packet_name(target)
    return str(getattr(target, "__name__", target))


@functools.cache
def _packet_name(op: OpOverload) -> str:
    return str(op.overloadpacket).removeprefix("aten.")


def bare_name(target: Any) -> str:
    """The same with no namespace, to look an op up in a table."""
    return op_name(target).rpartition(".")[2]


def is_lowering(target: Any) -> bool:
    """Whether this is a function of Inductor's IR, which cannot run on tensors."""
    return bool(getattr(target, "_inductor_lowering_function", False))

"""Reads a call by its op's schema, so that keywords and omitted defaults make no difference."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import Node

from fxgraft.inductor.recording import tensors_in

REQUIRED = object()
DIM_NAMES = frozenset({"dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim"})
_QUERIES = ("size", "sym_size", "stride", "sym_stride", "numel", "sym_numel", "dim")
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
    declared = op._schema.arguments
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


def arguments(node: Node) -> dict[str, Any]:
    """The arguments of a call to an op that has a schema, by name."""
    op: Any = node.target
    return dict(zip(parameters(op).names, bind(op, node.args, node.kwargs)))


def rank_for_dims(node: Node) -> int | None:
    """The rank that the ``dim`` arguments of this call count in."""
    adds_one = op_name(node.target) in ("stack", "unsqueeze")
    sources = [node] if adds_one else node.all_input_nodes[:1]
    tensors = tensors_in([source.meta.get("val") for source in sources])
    return tensors[0].dim() if tensors else None


def op_name(target: Any) -> str:
    """A short name for messages: "mean" for ``aten.mean.dim``, "acme.norm" for a custom op."""
    if isinstance(target, OpOverload):
        return str(target.overloadpacket).removeprefix("aten.")
    return str(getattr(target, "__name__", target))


def reads_only_sizes(node: Node) -> bool:
    """Whether ``node`` asks for a tensor's shape, and so does not keep its op from being dead."""
    return op_name(node.target) in _QUERIES or (node.target is getattr and "shape" in node.args)


def describe(value: Any) -> str:
    if not isinstance(value, Node):
        return f"a list of {len(value)}" if _holds_nodes(value) else repr(value)
    return op_name(value.target) if value.op.startswith("call") else "an input"


def _holds_nodes(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(item, Node) for item in value)

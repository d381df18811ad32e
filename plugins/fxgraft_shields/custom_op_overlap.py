"""A custom op or Triton kernel that writes a tensor and reads its copy (pytorch/pytorch#198031).

Inductor turns ``op(x.clone(), x)`` into ``op(x, x)``. It does so for two equal values too.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node, map_arg

import fxgraft
from fxgraft.graph import is_tensor
from fxgraft_shields.copies import copy_of
from fxgraft_shields.in_place import is_custom_write, owner, written_names


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    for node in list(filter(is_custom_write, graph.nodes)):
        if _copy_overlapping(node):
            ctx.remark("applied", "a custom op reads a copy of the tensor that it writes", node)


def _copy_overlapping(node: Node) -> bool:
    given, names = _arguments(node.kwargs), written_names(node)
    eager = _arguments(node.meta.get("eager_input_vals", ((), {}))[1])
    memory = {owner(target) for name in names for target in _tensors(given[name])}
    storages = [t.untyped_storage() for name in names for t in _tensors(eager.get(name))]
    copies = {
        (name, operand): copy_of(operand)
        for name, argument in given.items()
        # An operand that shares the written memory in eager too must go on doing so.
        if name not in names
        and not any(t.untyped_storage() in storages for t in _tensors(eager.get(name)))
        for operand in _tensors(argument)
        if owner(operand) in memory
    }
    if copies:
        new = {name: _replaced(name, argument, copies) for name, argument in given.items()}
        node.kwargs = {**node.kwargs, "kwargs": new} if "tensors_to_clone" in node.kwargs else new
    return bool(copies)


def _arguments(kwargs: Any) -> Any:
    """Those of a Triton kernel are one level down."""
    return kwargs["kwargs"] if "tensors_to_clone" in kwargs else kwargs


def _tensors(argument: Any) -> list[Any]:
    return list(filter(is_tensor, argument if isinstance(argument, (list, tuple)) else [argument]))


def _replaced(name: str, argument: Any, copies: dict[tuple[str, Node], Node]) -> Any:
    return map_arg(argument, lambda operand: copies.get((name, operand), operand))

"""The functional ops that Inductor may run in place, after the last pass has seen the graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from fxgraft.graph import (
    aliased,
    arguments,
    closure,
    collective_kind,
    is_view,
    packet,
    unpacked,
    value,
    written,
)
from fxgraft_shields.internals import written_parameters

aten = torch.ops.aten
INDEXED_WRITES = (aten.index_put.default, aten._unsafe_index_put.default)
VIEW_WRITES = (
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
)
Path = tuple[str, ...]
"""The steps from a view back to its owner. Two views with one path have the same elements."""
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional")


def calls_of(graph: Graph, ops: tuple[Any, ...]) -> list[Node]:
    return [node for op in ops for node in graph.find_nodes(op="call_function", target=op)]


def is_foreach(node: Node) -> bool:
    return _name(node).startswith("_foreach_") and isinstance(value(node), (list, tuple))


def is_custom_write(node: Node) -> bool:
    """Whether it stands for a custom op or a Triton kernel that writes some of its operands."""
    return _name(node) in _WRAPPERS


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def targets(node: Node) -> dict[Any, Any]:
    """The operands that ``node`` may overwrite, each under the index of the result that it becomes.

    The index of an op's only result is None.
    """
    args: Any = node.args
    kwargs: Any = node.kwargs
    if node.target in (*INDEXED_WRITES, *VIEW_WRITES) or collective_kind(node) == "all_reduce":
        return {None: args[0]}
    if is_foreach(node) and isinstance(args[0], (list, tuple)):  # a power's base may be a number
        writes = (n for item in node.users for n in item.users if n.target is aten.copy_.default)
        is_written_back = {write.args[0] for write in writes}.issuperset(args[0])
        return dict(enumerate(args[0])) if is_written_back else {}
    if not is_custom_write(node):
        return {}
    names = written_names(node)
    if "tensors_to_clone" in kwargs:
        return {name: kwargs["kwargs"][name] for name in names}
    changed = kwargs["_all_bases"] if "_all_bases" in names else [kwargs[name] for name in names]
    return dict(enumerate(changed, start=len(value(node)) - len(changed)))


def written_names(node: Node) -> list[str]:
    """The names of the arguments that a custom op or a Triton kernel writes."""
    kwargs: Any = node.kwargs
    if "tensors_to_clone" in kwargs:
        return list(kwargs["tensors_to_clone"])
    if "_all_bases" in kwargs:
        return ["_all_bases"]
    return [name for name in written_parameters(node.args[0]) if name in kwargs]


def lineage(node: Node) -> Iterator[Node]:
    """``node``, the value that it is a view of, and so on to the one that owns the memory."""
    base: Node | None = node
    while base is not None:
        yield base
        base = aliased(base)


def owner(node: Node) -> Node:
    *_, last = lineage(node)
    if call := unpacked(last):  # once two equal calls are merged, two nodes pick each result
        return next(item for item in call.users if item.args[1:] == last.args[1:])
    return last


def overwritten_by(node: Node) -> Node | None:
    """The value whose memory ``node`` may take over."""
    call = unpacked(node)
    target = targets(call).get(node.args[1]) if call else targets(node).get(None)
    return target if isinstance(target, Node) else None


def home(node: Node) -> Node:
    """The owner of the node's memory, or the input that it may be computed in."""
    own = base = owner(node)
    while (target := overwritten_by(base)) is not None:
        base = owner(target)
    return base if is_written_input(base) else own


def is_written_input(node: Node) -> bool:
    """Inductor overwrites an input only if the graph writes it anyway."""
    return node.op == "placeholder" and any(node in written(user) for user in node.users)


def may_be_overwritten(node: Node) -> bool:
    base = owner(node)
    return base.op != "placeholder" or is_written_input(base)


def new_value(write: Node) -> Node | None:
    """The owner of what a ``copy_`` puts into an input."""
    source = write.args[1] if write.target is aten.copy_.default else None
    return owner(source) if isinstance(source, Node) else None


def earlier_values(node: Node, write: Node) -> list[Node]:
    """What may be in an input's memory before ``write``, and is not what that writes."""
    new = new_value(write)

    def sharing(base: Node) -> Iterator[Node]:
        for user in (user for user in base.users if user < write):
            results = [user, *(item for item in user.users if unpacked(item) is user)]
            yield from (r for r in results if overwritten_by(r) is base and r is not new)
            if is_view(user) and owner(user) is owner(base):
                yield user

    return list(closure([node], sharing))


def path_of(view: Node) -> Path:
    return tuple(map(step_of, lineage(view)))[:-1]


def path_written(write: Node) -> Path:
    """That of the view which one of ``VIEW_WRITES`` fills."""
    return step_of(write), *path_of(write.all_input_nodes[0])


def step_of(node: Node) -> str:
    """The same for a view as for the op that writes that view."""
    where = {name: given for name, given in arguments(node).items() if name not in ("self", "src")}
    return f"{str(packet(node)).removesuffix('_scatter')}{where or node.args[1:]}"

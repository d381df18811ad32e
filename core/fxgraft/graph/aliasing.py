"""Which nodes share memory, and which of them write to it."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph.calls import Invocation, bare_name, invocation, parameters
from fxgraft.graph.collectives import collective_kind
from fxgraft.graph.traversal import closure
from fxgraft.graph.values import nodes_in, tensors_in, unpacked
from fxgraft.inductor.internals.ops import HigherOrderOperator, OpOverload, returns_alias, schema_of
from fxgraft.inductor.internals.storages import storage_id

MAY_WRITE = "fxgraft_may_write"
"""In ``meta``, says whether a pre_grad call that has no schema may write to its inputs."""

_IN_PLACE_OPERATORS = {
    getattr(operator, name)
    for name in dir(operator)
    if name in ("setitem", "delitem")
    or (name.startswith("i") and hasattr(operator, f"__{name[1:]}__"))
}
_SIZE_QUERIES = {"size", "stride", "numel", "dim"}
_SIZE_QUERIES |= {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset"}


def is_view(node: Node) -> bool:
    """Whether the node only renames memory that exists already. Unpacking a result does."""
    target = node.target if isinstance(node.target, OpOverload) else invocation(node).target
    if isinstance(target, OpOverload):
        return target.is_view or target is torch.ops.aten._unsafe_view.default
    return unpacked(node) is not None


def written(node: Node) -> list[Node]:
    """The inputs that ``node`` may change in place."""
    if MAY_WRITE in node.meta:
        return node.all_input_nodes if node.meta[MAY_WRITE] else []
    call = invocation(node)
    if isinstance(call.target, OpOverload):
        return _declared_writes(call) or _updated_statistics(call)
    if isinstance(call.target, HigherOrderOperator):
        return node.all_input_nodes if call.target.name().endswith("_mutation") else []
    if node.op == "call_method":
        return node.all_input_nodes[:1] if str(node.target).endswith("_") else []
    return node.all_input_nodes[:1] if call.target in _IN_PLACE_OPERATORS else []


def _declared_writes(call: Invocation) -> list[Node]:
    names = parameters(call.target).written
    return nodes_in(list(map(call.named().get, names))) if names else []


def _updated_statistics(call: Invocation) -> list[Node]:
    """Batch norm and instance norm update their running statistics, and their schemas hide it."""
    if "running_mean" not in parameters(call.target).names:
        return []
    name, given = call.target.name(), call.named()
    is_training = given.get("training") or given.get("use_input_stats")
    if not is_training or "backward" in name or "functional" in name:
        return []
    return nodes_in([given["running_mean"], given["running_var"]])


def aliased(node: Node) -> Node | None:
    """The input whose memory the node's result lives in, if there is one.

    One of an op's several fresh results has memory of its own, though ``getitem`` names it.
    """
    call = invocation(node)
    if call.target is operator.getitem:
        source, index = call.args
        changed = _returned_writes(invocation(source))
        if isinstance(index, int) and 0 <= index < len(changed):
            return changed[index]
        return source if is_view(source) or not is_view(node) else None
    if not isinstance(call.target, OpOverload):
        return None
    if is_view(node) or collective_kind(node) == "wait":
        return call.args[0] if call.args and isinstance(call.args[0], Node) else None
    has_one_result = len(schema_of(call.target).returns) == 1
    return next(iter(_returned_writes(call)), None) if has_one_result else None


def _returned_writes(call: Invocation) -> list[Node]:
    """The inputs that an in-place op returns."""
    if isinstance(call.target, OpOverload) and returns_alias(call.target):
        return _declared_writes(call)
    return []


def views_of(node: Node) -> dict[Node, None]:
    """``node`` and its views, as an ordered set."""
    return closure(
        [node], lambda base: (u for u in base.users if is_view(u) and aliased(u) is base)
    )


def owners(nodes: Iterable[Node]) -> dict[Node, Node]:
    """For each of these nodes, given in order, the one that allocated its memory."""
    owner: dict[Node, Node] = {}
    for node in nodes:
        base = aliased(node)
        owner[node] = node if base is None else owner.get(base, base)
    return owner


def readers(nodes: Iterable[Node], owner: Mapping[Node, Node]) -> dict[Node, list[Node]]:
    """For each of the ``owners``, those of ``nodes`` that read its contents, in their order."""
    found: dict[Node, list[Node]] = {node: [] for node in owner}
    for node in nodes:
        is_blank = node.target is torch.ops.aten.empty_like.default
        if not (is_view(unpacked(node) or node) or reads_only_sizes(node) or is_blank):
            for buffer in {owner[source] for source in node.all_input_nodes}:
                found[buffer].append(node)
    return found


def reads_only_sizes(node: Node) -> bool:
    """Whether ``node`` asks for a tensor's shape or strides, and needs none of its contents."""
    if node.target is getattr:
        return "shape" in node.args
    return node.op.startswith("call") and bare_name(node.target) in _SIZE_QUERIES


def storages(result: Any) -> set[Hashable]:
    """Identifies the memory of a value or a node, by its fake tensors.

    This sees aliases that no schema declares. Nodes with no value may all alias.
    """
    if isinstance(result, Node):
        if "val" not in result.meta:
            return {None}
        result = result.meta["val"]
    return {_storage(tensor) for tensor in tensors_in(result)}


def _storage(tensor: torch.Tensor) -> Hashable:
    try:
        return storage_id(tensor.untyped_storage())
    except (RuntimeError, NotImplementedError):
        return id(tensor)

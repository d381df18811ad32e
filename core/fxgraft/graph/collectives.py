"""Recognises the ops that talk to other ranks."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph.calls import arguments, bare_name, invocation
from fxgraft.graph.sizes import guess_size
from fxgraft.graph.values import value
from fxgraft.inductor.internals.distributed import group_named
from fxgraft.inductor.internals.ops import OpOverload, returns_alias, schema_of

FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
COMMUNICATION = ("c10d", "symm_mem", "torchrec", "_dtensor", "fsdp", *FUNCTIONAL_COLLECTIVES)
_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast")
_GROUP_PARAMETERS = ("group", "group_name", "process_group", "pg")


def collective_kind(node: Node) -> str | None:
    """For a node that starts a transfer or waits for one, its kind or "wait"; otherwise None."""
    target = invocation(node).target
    return kind_of(target) if isinstance(target, OpOverload) else None


@functools.cache
def kind_of(op: OpOverload) -> str | None:
    if op.namespace not in FUNCTIONAL_COLLECTIVES:
        return None
    if bare_name(op) == "wait_tensor":
        return "wait"
    return next((kind for kind in _KINDS if bare_name(op).startswith(kind)), None)


def communicates(op: OpOverload) -> bool:
    """True for torch's own ops, and for a custom op that takes a process group."""
    return op.namespace in COMMUNICATION or any(
        argument.name in _GROUP_PARAMETERS and str(argument.type) != "int"
        for argument in schema_of(op).arguments
    )


def awaited(wait: Node) -> Node | None:
    """The collective that ``wait`` completes, or None if it started outside the graph."""
    node = invocation(wait).args[0]
    while isinstance(node, Node) and collective_kind(node) in (None, "wait"):
        target, args, _ = invocation(node)
        is_alias = returns_alias(target)
        is_alias |= target in (operator.getitem, torch.ops.aten._unsafe_view.default)
        node = args[0] if is_alias or collective_kind(node) else None
    return node if isinstance(node, Node) else None


def group_size(collective: Node) -> int | None:
    """The number of ranks in a collective, or None if its group is unknown to this process."""
    named = arguments(collective)
    if "group_size" in named:
        return guess_size(value(named["group_size"]))
    if splits := named.get("output_split_sizes"):
        return len(splits)
    try:
        return ranks_in(named["group_name"])
    except (AttributeError, KeyError, RuntimeError, TypeError):
        return None


def ranks_in(group: Any) -> int:
    """The size of a process group, which a graph may give by its name."""
    return (group_named(group) if isinstance(group, str) else group).size()

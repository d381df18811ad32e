"""Counts the bytes that a kernel reads from memory and writes to it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from fxgraft.graph import (
    aliased,
    guess_size,
    is_pointwise,
    is_view,
    launches_kernel,
    operands,
    tensors,
    written,
)
from fxgraft.graph.calls import bare_name, invocation

# These fetch one element of their first argument for each that they return.
_GATHERS = ("embedding", "gather", "index", "index_select", "take", "_unsafe_index")
# These take only a shape or a dtype from their first argument.
_IGNORES_FIRST = ("copy", "fill", "zero", "new_empty", "new_full", "new_ones", "new_zeros")
# In place, these touch only the elements that their indices name.
_SCATTERS = ("index_put", "_unsafe_index_put", "scatter", "scatter_add", "scatter_reduce")


class Traffic(NamedTuple):
    read: int
    written: int


def traffic(nodes: Sequence[Node]) -> Traffic:
    """The bytes that cross the boundary of ``nodes``, given in graph order, if they are fused.

    Memory counts once, however many nodes or views reach it, and only the part that is used.
    Symbolic sizes count at their values in the call being compiled.
    """
    inside = set(nodes)
    buffer: dict[Node, Node] = {}
    for node in nodes:
        for used in (*operands(node), node):
            if used not in buffer:
                buffer[used] = _buffer_of(used, buffer)
    escaping = {buffer[n] for n in nodes if any(user not in inside for user in n.users)}

    reads: dict[Node, dict[object, int]] = defaultdict(dict)
    writes: dict[Node, dict[object, int]] = defaultdict(dict)
    for node in reversed(nodes):
        if not launches_kernel(node):
            continue
        for target in written(node):
            if buffer[target] not in inside:
                writes[buffer[target]][_window(target)] = _bytes_written(node, target)
        # Of a temporary, only the elements that are read get computed.
        share = 1.0
        if buffer[node] is node and node not in escaping and is_pointwise(node):
            share = min(1.0, sum(reads[node].values()) / max(1, _bytes(node)))
        for used in operands(node):
            windows, window = reads[buffer[used]], _window(used)
            windows[window] = max(windows.get(window, 0), _bytes_read(node, used, share))

    def is_outer(node: Node) -> bool:
        """True also for a ``getitem`` that only names a result of an op outside."""
        return node not in inside or (is_view(node) and node.args[0] not in inside)

    def total(accesses: dict[Node, dict[object, int]]) -> int:
        outer = ((b, windows) for b, windows in accesses.items() if is_outer(b))
        return sum(min(sum(windows.values()), _bytes(b)) for b, windows in outer)

    results = (n for n in escaping if not is_outer(n))
    return Traffic(total(reads), total(writes) + sum(map(_bytes, results)))


def _buffer_of(node: Node, known: dict[Node, Node]) -> Node:
    # The chain of a value that is updated in place may be as long as the graph.
    for _ in range(32):
        base = aliased(node)
        if base is None:
            break
        if base in known:
            return known[base]
        node = base
    return node


def _op_name(node: Node) -> str:
    return bare_name(invocation(node).target).removesuffix("_")


def _bytes_read(node: Node, used: Node, share: float) -> int:
    name, size = _op_name(node), _bytes(used)
    args = invocation(node).args
    if args and used is args[0] and used not in args[1:]:
        if name in _IGNORES_FIRST or name.endswith("_like"):
            return 0
        if name in _GATHERS:
            return min(size, _bytes(node))
        if name in _SCATTERS and used in written(node):
            return 0
    if share < 1.0 and (values := tensors(used)):
        elements = share * math.prod(map(guess_size, tensors(node)[0].shape))
        return min(size, round(elements) * values[0].element_size())
    return size


def _bytes_written(node: Node, target: Node) -> int:
    if _op_name(node) not in _SCATTERS or not tensors(target):
        return _bytes(target)
    others = (t for used in operands(node) if used is not target for t in tensors(used))
    elements = max((math.prod(map(guess_size, t.shape)) for t in others), default=0)
    return min(_bytes(target), elements * tensors(target)[0].element_size())


def _bytes(node: Node) -> int:
    return sum(_extent(t)[0] * t.element_size() for t in tensors(node))


def _window(node: Node) -> object:
    """Equal for views that cover the same elements of a buffer, in whatever shape."""
    return tuple(map(_extent, tensors(node)))


def _extent(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The number of distinct elements, and the offsets of the first and the last."""
    sizes = [guess_size(size) for size in tensor.shape]
    if tensor.layout != torch.strided or 0 in sizes:
        return math.prod(sizes), 0, 0
    dims = [(size, guess_size(stride)) for size, stride in zip(sizes, tensor.stride())]
    reach = sum((size - 1) * stride for size, stride in dims)
    first = guess_size(tensor.storage_offset())
    return min(math.prod(size for size, stride in dims if stride), reach + 1), first, first + reach

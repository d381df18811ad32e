"""Applies the memory model to a training step, whose tangents take memory too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.autograd import Function
from torch.fx import Node

from fxgraft.graph import (
    Buffer,
    buffers_used,
    closure,
    guess_size,
    is_backward,
    is_pointwise,
    is_tangent,
    is_view,
    live_bytes,
    tensors,
)

Sizer = Callable[[Any], int]


def peak(nodes: Sequence[Node], spared: Collection[Node] = (), size: Sizer = guess_size) -> int:
    """``spared`` are the tangents whose zeros take no memory."""
    used = buffers_used(nodes, size=size)
    late = [*filter(_late(nodes).__contains__, nodes)]
    for tangent in (node for node in nodes if is_tangent(node) and node not in spared):
        given = Buffer(sum(size(t.numel()) * t.element_size() for t in tensors(tangent)))
        # Its readers may be fused into the kernels up to the next stored value. An older torch
        # holds it until the backward ends.
        fused = closure([tangent], lambda n: (u for u in n.users if is_pointwise(u) or is_view(u)))
        is_freed = hasattr(Function, "boxed_grads_call")
        for node in late[:1] + [n for n in late if not is_freed or n in fused]:
            used[node].append(given)
    return max(live_bytes(used.values()), default=0)


def saved(nodes: Sequence[Node], size: Sizer) -> int:
    """The bytes that the forward allocates, and that the backward reads or the caller gets."""
    used, late = buffers_used(nodes, size=size), _late(nodes)
    early = {b for node in nodes if node not in late and not is_backward(node) for b in used[node]}
    return sum(buffer.size for buffer in early & {b for node in late for b in used[node]})


def _late(nodes: Sequence[Node]) -> set[Node]:
    tangents = [*filter(is_tangent, nodes)]
    return (closure(tangents, lambda node: node.users).keys() & nodes) - {*tangents}

"""Holds Inductor's scheduler to a graph's order, by marker nodes that generate no code.

A fence cuts the kernels into those lowered before it and those lowered after. Nothing moves or
fuses across it, and on each side the scheduler is as free as ever. ``control_deps`` cannot do
this: it orders FX nodes, and so forces each of them into a buffer. Every edge that a fence adds
points forward in the graph's order, so it cannot form a cycle with another plugin's pins.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from fxgraft.inductor.draws import follows_eager, is_opaque

__all__ = ["insert_fences", "materialize"]

_LIBRARY = torch.library.Library("fxgraft", "FRAGMENT")
_LIBRARY.define("fence() -> ()")
_LIBRARY.define("materialize(Tensor value) -> ()", tags=(torch.Tag.flexible_layout,))
for _name in ("fence", "materialize"):
    _LIBRARY.impl(_name, lambda *_: None, "CompositeExplicitAutograd")
_FENCE = has_side_effect(torch.ops.fxgraft.fence.default)
_MATERIALIZE = has_side_effect(torch.ops.fxgraft.materialize.default)

# The edges across a fence are a product of two counts, so one of them is capped.
_MAX_AWAITED = 64


def insert_fences(graph: Graph, before: Collection[Node]) -> None:
    """Put a fence before each of these nodes.

    With ``fallback_random``, the graph's random draws then keep their order too.
    """
    _register_lowerings()
    # A fence orders the kernels behind it, so one more must follow the last of them.
    for node in (*before, graph.output_node()):
        with graph.inserting_before(node):
            graph.call_function(_FENCE)


def materialize(node: Node) -> None:
    """Compute ``node`` into a buffer where it stands, rather than inline in its later users."""
    _register_lowerings()
    with node.graph.inserting_after(node):
        node.graph.call_function(_MATERIALIZE, (node,))


@dataclass
class _Progress:
    """How far the fences of one graph have got through its lowered operations."""

    done: int = 0
    awaited: list[str] = field(default_factory=list)
    last_draw: list[str] = field(default_factory=list)


_progress: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()


@functools.cache
def _register_lowerings() -> None:
    from torch._inductor.lowering import register_lowering

    register_lowering(_FENCE, type_promotion_kind=None)(_lower_fence)
    register_lowering(_MATERIALIZE, type_promotion_kind=None)(_lower_materialize)


def _lower_materialize(value: Any) -> None:
    value.realize()


def _lower_fence() -> None:
    """Make the operations since the last fence wait for those before it."""
    from torch._inductor.virtualized import V

    progress = _progress.setdefault(V.graph, _Progress())
    operations = V.graph.operations[progress.done :]
    progress.done = len(V.graph.operations)
    waits = V.graph.additional_buffer_deps

    written: set[str] = set()
    unread: dict[str, None] = {}
    for operation in operations:
        reads = operation.get_read_names()
        # The others wait through their inputs. An edge of their own could only hinder fusion.
        if written.isdisjoint(reads):
            waits[operation.get_operation_name()].update(progress.awaited)
        for name in reads:
            unread.pop(name, None)
        written.update(_buffers(operation))
        unread.update(dict.fromkeys(_buffers(operation)))
        if follows_eager() and _may_draw(getattr(operation, "op_overload", None)):
            waits[operation.get_operation_name()].update(progress.last_draw)
            progress.last_draw = list(_buffers(operation)[:1])
    progress.awaited = list(unread)[-_MAX_AWAITED:] or progress.awaited


def _may_draw(op: Any) -> bool:
    return is_opaque(op) or torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _buffers(operation: Any) -> Sequence[str]:
    return [buffer.get_name() for buffer in operation.get_outputs()]

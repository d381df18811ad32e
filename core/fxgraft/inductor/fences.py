"""Holds Inductor's scheduler to a graph's order, by marker nodes that generate no code.

A fence cuts the kernels into those lowered before it and those lowered after. Nothing moves or
fuses across it, and on each side the scheduler is as free as ever. ``control_deps`` cannot do
this: it orders FX nodes, and so forces each of them into a buffer. Every edge that a fence adds
points forward in the graph's order, so it cannot form a cycle with another plugin's pins.

A pin is a fence that orders less: only collectives, waits and library kernels, and the generated
kernels whose results it names. All else may still move and fuse across it.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from fxgraft.graph import may_draw
from fxgraft.inductor.draws import follows_eager

__all__ = ["insert_fences", "materialize"]

_LIBRARY = torch.library.Library("fxgraft", "FRAGMENT")
_LIBRARY.define("fence() -> ()")
_LIBRARY.define("materialize(Tensor value) -> ()", tags=(torch.Tag.flexible_layout,))
_LIBRARY.define("pin(Tensor[] values) -> ()", tags=(torch.Tag.flexible_layout,))
_LIBRARY.define("free_early() -> ()")
for _name in ("fence", "materialize", "pin", "free_early"):
    _LIBRARY.impl(_name, lambda *_: None, "CompositeExplicitAutograd")
_FENCE = has_side_effect(torch.ops.fxgraft.fence.default)
_MATERIALIZE = has_side_effect(torch.ops.fxgraft.materialize.default)
_FREE_EARLY = has_side_effect(torch.ops.fxgraft.free_early.default)
PIN = has_side_effect(torch.ops.fxgraft.pin.default)


def insert_fences(graph: Graph, before: Collection[Node], *, free_early: bool = False) -> None:
    """Put a fence before each of these nodes.

    With ``fallback_random``, the graph's random draws then keep their order too.

    With ``free_early``, each buffer is freed after its last use. Inductor would keep some for a
    later one of their size: as many as fit below its estimate of the peak, which lacks scratch.
    """
    # A fence orders the kernels behind it, so one more must follow the last of them.
    for node in (*before, graph.output_node()):
        with graph.inserting_before(node):
            mark(graph, _FENCE)
    if free_early:
        with graph.inserting_before(graph.output_node()):
            mark(graph, _FREE_EARLY)


def materialize(node: Node) -> None:
    """Compute ``node`` into a buffer where it stands, rather than inline in its later users."""
    with node.graph.inserting_after(node):
        mark(node.graph, _MATERIALIZE, node)


def missing_from_lowering(name: str) -> str | None:
    """Probes for what Inductor only sets on an instance, or only reads from a node's target."""
    from torch._inductor.graph import GraphLowering

    methods = (inspect.unwrap(m) for m in vars(GraphLowering).values() if inspect.isfunction(m))
    codes = (method.__code__ for method in methods)
    found = any(name in code.co_names or name in code.co_consts for code in codes)
    return None if found else f"Inductor's GraphLowering knows no {name}"


def mark(graph: Graph, marker: Any, *args: Any) -> None:
    """Add a marker at the insertion point."""
    _register_lowerings()
    graph.call_function(marker, args).meta["val"] = None


@functools.cache
def _register_lowerings() -> None:
    from torch._inductor.lowering import register_lowering

    lowerings: Any = {_FENCE: _lower_fence, _MATERIALIZE: _lower_materialize, PIN: _lower_pin}
    lowerings[_FREE_EARLY] = _lower_free_early
    for marker, lowering in lowerings.items():
        register_lowering(marker, type_promotion_kind=None)(_unless_inlined(lowering))


def _unless_inlined(lowering: Callable[..., None]) -> Callable[..., None]:
    """A body such as FlexAttention's ``score_mod`` becomes one expression inside a kernel.

    It has no kernels to order, and cannot have a buffer.
    """
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    def lower(*args: Any) -> None:
        if isinstance(V.graph, GraphLowering):
            lowering(*args)

    return lower


@dataclass
class _Progress:
    """How far the markers of one kind have got through a graph's lowered operations."""

    done: int = 0
    awaited: list[str] = field(default_factory=list)
    """The buffers that the next fence, collective or wait must follow."""
    latest: list[str] = field(default_factory=list)
    """The result of the latest random op for fences, and of the latest collective for pins."""


_progress: weakref.WeakKeyDictionary[Any, dict[Any, _Progress]] = weakref.WeakKeyDictionary()


def _since_last(marker: Any) -> tuple[_Progress, Iterator[tuple[Any, Any]]]:
    """The operations lowered since the last such marker, each with what it waits for."""
    from torch._inductor.virtualized import V

    progress = _progress.setdefault(V.graph, {}).setdefault(marker, _Progress())
    operations, waits = V.graph.operations[progress.done :], V.graph.additional_buffer_deps
    progress.done = len(V.graph.operations)
    return progress, ((op, waits[op.get_operation_name()]) for op in operations)


def _lower_materialize(value: Any) -> None:
    value.realize()


def _lower_free_early() -> None:
    from torch._inductor import config
    from torch._inductor.virtualized import V

    V.graph.codegen = config.patch(allow_buffer_reuse=False)(V.graph.codegen)  # type: ignore[method-assign]


def _lower_fence() -> None:
    """Make the operations since the last fence wait for those before it."""
    progress, operations = _since_last(_FENCE)
    written: set[str] = set()
    unread: dict[str, None] = {}
    for operation, waits in operations:
        reads = operation.get_read_names()
        # The others wait through their inputs. An edge of their own could only hinder fusion.
        if written.isdisjoint(reads):
            waits.update(progress.awaited)
        for name in reads:
            unread.pop(name, None)
        written.update(_buffers(operation))
        unread.update(dict.fromkeys(_buffers(operation)))
        if follows_eager() and may_draw(getattr(operation, "op_overload", None)):
            waits.update(progress.latest)
            progress.latest = list(_buffers(operation)[:1])
    if unread:
        from fxgraft.inductor.barrier import Barrier

        progress.awaited = [Barrier(unread, operation.get_device()).get_name()]
        progress.done += 1


def _lower_pin(values: Sequence[Any]) -> None:
    """Keep the operations since the last pin between the collectives and waits around them."""
    from torch._inductor import ir

    for value in values:
        value.realize()
    results = {value.maybe_get_name() for value in values}
    progress, operations = _since_last(PIN)
    for operation, waits in operations:
        is_library = isinstance(operation, (ir.ExternKernel, ir.TemplateBuffer))
        if is_library or values:
            waits.update(progress.latest)
        names = list(_buffers(operation)[:1])
        if isinstance(operation, ir._CollectiveKernel):
            waits.update(progress.awaited)
            progress.latest, progress.awaited = names, []
        elif is_library or results.intersection(names):
            # An edge from a kernel's temporary would force that into memory.
            progress.awaited += names


def _buffers(operation: Any) -> Sequence[str]:
    return [buffer.get_name() for buffer in operation.get_outputs()]

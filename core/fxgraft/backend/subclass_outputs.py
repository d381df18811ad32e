"""Restores the sizes that a graph leaves out of its results, so that a layout is always exact.

torch fixes the layout of the outputs before it traces the graph. If tracing then specialises a
size, as a decomposition may, the graph does not return it. From torch 2.14 that is allowed for
a size that can be read off an inner tensor.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from fxgraft.wrappers import Layout, Plain, Spec, Subclass


@dataclass(frozen=True)
class _Spare:
    """A flat value that equals ``getattr(tensor, method)(dim)`` for the tensor at ``position``."""

    position: int
    method: str
    dim: int


_Slot = _Spare | Literal["value", "int"]


def complete_outputs(spec: Spec, namespace: dict[str, Any]) -> None:
    """See to it that ``compiled_fn``, in a wrapper's globals, returns all that ``spec`` lists.

    Only a call shows how many results a graph has. So the first call looks, and a graph that has
    them all is called directly from then on.
    """
    slots: list[_Slot] = []
    for layout in spec.outputs:
        _add_slots(layout, slots)
    if not any(isinstance(slot, _Spare) for slot in slots):
        return
    graph: Callable[[list[Any]], Sequence[Any]] = namespace["compiled_fn"]

    def compiled_fn(args: list[Any]) -> Sequence[Any]:
        outs = graph(args)
        missing = len(slots) + spec.saved - len(outs)
        if missing <= 0:
            namespace["compiled_fn"] = graph
            return outs
        return _completed(outs, slots, missing)

    namespace["compiled_fn"] = compiled_fn


def _add_slots(layout: Layout, slots: list[_Slot]) -> dict[str, int]:
    """Returns, for "size" and "stride", the position of a tensor that has those of ``layout``."""
    if not isinstance(layout, (Plain, Subclass)):
        slots.append("value")
        return {}
    if isinstance(layout, Plain):
        sources = {"size": len(slots), "stride": len(slots)}
        slots.append("value")
    else:
        same = {"size": layout.same_size, "stride": layout.same_stride}
        found = [_add_slots(part, slots) for part in layout.parts.values()]
        sources = {method: at for part in found for method, at in part.items() if same[method]}
    for method, dims in (("size", layout.symbolic_sizes), ("stride", layout.symbolic_strides)):
        slots += [_Spare(sources[method], method, d) if method in sources else "int" for d in dims]
    return sources


def _completed(outs: Sequence[Any], slots: list[_Slot], missing: int) -> Sequence[Any]:
    """``outs`` with each spare value read anew; unchanged if too much is missing to do so."""
    present = sum(isinstance(slot, _Spare) for slot in slots) - missing
    if present < 0:
        return outs
    rest, flat = deque(outs), list[Any]()
    for position, slot in enumerate(slots):
        if not isinstance(slot, _Spare):
            if not rest:
                return outs
            flat.append(rest.popleft())
            continue
        flat.append(getattr(flat[slot.position], slot.method)(slot.dim))
        # Drop the graph's own copy, unless the ints before the next tensor are all spoken for.
        ints = list(takewhile(lambda value: isinstance(value, int), rest))
        wanted = list(takewhile(lambda later: later != "value", slots[position:]))
        if present and len(ints) > wanted.count("int"):
            rest.popleft()
            present -= 1
    return [*flat, *rest]

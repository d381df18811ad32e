"""Estimates the memory that a graph holds as it runs, from the lifetimes of its values.

Inputs are not counted, nor is an op's scratch space unless ``meta["scratch_bytes"]`` gives it.
A pointwise result that only feeds pointwise ops and reductions is taken to be fused away, so
that its operands live on instead.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fxgraft.host.frozen import Call, Frozen
from fxgraft.inductor.sizes import size_hint
from fxgraft.verify.samples import is_plain
from fxgraft.verify.standins import op_name

_POINTS = 240
_INLINED = {"convert_element_type", "_to_copy", "full", "full_like", "iota", "arange", "scatter"}
_INLINED |= {"gather", "inductor_random", "constant_pad_nd", "slice_scatter", "select_scatter"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "prod"}
_REDUCTIONS |= {"var", "var_mean", "prepare_softmax_online", "copy_"}

Buffer = tuple[int, int]
"""The position of the call that allocates it, and its storage there."""


def curve(graph: Frozen) -> dict[str, Any]:
    calls = graph.calls
    storages = {call.name: _storages(call.value) for call in calls}
    fused = _fused_away(calls, storages)
    held: dict[str, set[Buffer]] = {}
    views: set[str] = set()  # of a value that was fused away
    sizes: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for position, call in enumerate(calls):
        inputs, own = call.inputs(), storages[call.name]
        read = set().union(*(held[name] for name in inputs))
        last_use |= dict.fromkeys(read, position)
        bases = [name for name in inputs if not own.keys().isdisjoint(storages[name])]
        if call.name in fused or not views.isdisjoint(bases):
            held[call.name] = read
            views.add(call.name)
        elif op_name(call) == "wait_tensor":
            held[call.name] = read
        elif bases:
            held[call.name] = {buffer for buffer in read if buffer[1] in own} or read
        else:
            new = {(position, key): n for key, n in own.items() if call.op.startswith("call")}
            held[call.name] = set(new)
            sizes |= new
        if isinstance(scratch := call.meta.get("scratch_bytes"), int):
            sizes[position, 0] = scratch
    steps = [0] * (len(calls) + 1)
    for buffer, size in sizes.items():
        steps[buffer[0]] += size
        steps[last_use.get(buffer, buffer[0]) + 1] -= size
    first = sum(call.op == "placeholder" for call in calls)
    live = list(itertools.accumulate(steps))[first:-1]
    width = max(1, math.ceil(len(live) / _POINTS))
    tangents = {c.name for c in graph.placeholders if str(c.target).startswith("tangents")}
    starts = (i for i, call in enumerate(calls[first:]) if not tangents.isdisjoint(call.inputs()))
    start = next(starts, None)
    return {
        "peak_bytes": max(live, default=0),
        "live_bytes": [max(live[i : i + width]) for i in range(0, len(live), width)],
        "backward_starts": None if start is None else round(start / len(live), 4),
    }


def _storages(value: Any) -> dict[int, int]:
    """The bytes in each. A size that depends on data counts as none."""
    found = (t.untyped_storage() for t in pytree.tree_leaves(value) if is_plain(t))
    return {storage._cdata: size_hint(storage.nbytes()) or 0 for storage in found}


def _fused_away(calls: list[Call], storages: dict[str, dict[int, int]]) -> set[str]:
    needed: set[str] = set()
    fused = set()
    for call in reversed(calls):
        inputs, name = call.inputs(), op_name(call)
        is_view = any(not storages[call.name].keys().isdisjoint(storages[n]) for n in inputs)
        inlines = name in _INLINED or torch.Tag.pointwise in getattr(call.target, "tags", ())
        if inlines and not is_view and call.name not in needed:
            fused.add(call.name)
        if not (inlines or name in _REDUCTIONS) and (not is_view or call.name in needed):
            needed.update(inputs)
    return fused

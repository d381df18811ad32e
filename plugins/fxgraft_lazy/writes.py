"""Records a write in place. One that covers all of a memory becomes an op that makes a new one.

``z.div_(t)`` then leaves the same record as ``z / t``, in which rows can be picked and skipped.
"""

from __future__ import annotations

import functools

import torch

from fxgraft_lazy import internals
from fxgraft_lazy.handles import Memory
from fxgraft_lazy.record import Entry, Unrecordable, Value, replaced
from fxgraft_lazy.tracing import call, trace

aten = torch.ops.aten


def write(memory: Memory, entry: Entry) -> None:
    try:
        new = _out_of_place(entry)
        memory.move(new, functools.partial(_moved, new, {}))
    except Unrecordable:
        memory.written_by(entry)


def _moved(new: Value, repeated: dict[Entry, Entry], value: Value) -> Value:
    """The view of ``new`` that ``value`` is of its base."""
    if value == value.base:
        is_alike = new.layout.shape == value.layout.shape
        return new if is_alike else call(aten.view.default, new, list(value.layout.shape))
    if (view := value.entry) not in repeated:
        if len(view.inputs) > 1:
            raise Unrecordable
        source = _moved(new, repeated, view.inputs[0])
        args, kwargs = replaced(Value, lambda _: source, (view.args, view.kwargs))
        repeated[view] = trace(view.op, args, kwargs)[0]
    return Value(repeated[view], value.index)


def _out_of_place(entry: Entry) -> Value:
    """Raises Unrecordable unless the result can stand for the whole memory."""
    if len(entry.written) > 1 or not isinstance(target := entry.args[0], Value):
        raise Unrecordable
    view, base = target.layout, target.base.layout
    is_whole = (view.numel, view.dtype) == (base.numel, base.dtype)
    if not (is_whole and view.is_contiguous and base.is_contiguous):
        raise Unrecordable
    op, args, kwargs = internals.out_of_place(entry.op), entry.args, entry.kwargs
    if entry.op is aten.copy_.default:
        op, args, kwargs = aten.clone.default, args[1:2], {"memory_format": torch.contiguous_format}
    elif op is None or torch.Tag.pointwise not in op.tags:
        raise Unrecordable
    result = Value(trace(op, args, kwargs, entry.heads, entry.after, entry.is_backward)[0])
    if (result.layout.shape, result.layout.dtype) != (view.shape, view.dtype):
        raise Unrecordable
    if not result.layout.is_contiguous or result.base != result:
        raise Unrecordable
    return result

"""Records an op on lazy tensors, and gives out tensors for its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxgraft.graph import is_custom_op
from fxgraft_lazy import internals, rows, tracing
from fxgraft_lazy.handles import Handle, bare, heads_of, is_real, memory_of, new_handle, pending
from fxgraft_lazy.layouts import is_contiguous
from fxgraft_lazy.record import Head, Unrecordable, Value, instances, is_small, largest, replaced
from fxgraft_lazy.results import unread
from fxgraft_lazy.writes import write

aten = torch.ops.aten
_SAME = (aten.detach.default, aten.alias.default)


def record(
    op: internals.Op,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_backward: bool,
    heads: frozenset[Head] = frozenset(),
) -> Any:
    """Returns what the op would, or raises Unrecordable. A factory needs ``heads``."""
    lazy = pending((args, kwargs))
    memories = {h._value.base: memory for h in lazy if (memory := memory_of(h))}
    if op in _SAME:
        return _view(args[0], args[0]._value)
    if op is aten.new_empty_strided.default and is_contiguous(*args[1:]):
        # The backward of a write to a view starts so. Given strides, no op can be split by rows.
        op, args = aten.new_zeros.default, args[:2]
    heads |= heads_of(lazy)
    real = [t for t in instances(torch.Tensor, (args, kwargs)) if not memory_of(t)]
    changed = tracing.written(op, args, kwargs)
    if is_custom_op(op):
        check_rule(op, args, kwargs)
    elif not (tracing.can_wait(op) and all(map(is_real, real)) and all(map(memory_of, changed))):
        raise Unrecordable
    is_heavy = any(memory.last.is_heavy for memory in memories.values())
    if not is_heavy and any(_is_large(tensor, heads) for tensor in real):
        raise Unrecordable  # as with the gradient of logits that were computed whole
    _check_indices(op, args)
    tracing.check_room(heads, real)

    values = {id(handle): handle._value for handle in lazy}
    after = [memory.last for memory in memories.values() if memory.last is not memory.base.entry]
    result = None if after else rows.picked(op, args)
    if result is None:
        values |= {id(t): tracing.snapshot(bare(t), heads) for t in real}
        args, kwargs = replaced(torch.Tensor, lambda tensor: values[id(tensor)], (args, kwargs))
        entry, result = tracing.trace(op, args, kwargs, heads, after, is_backward)
        if any(r.base is not None and r.base not in memories for r in entry.results):
            raise Unrecordable  # a view of a real tensor must follow that tensor
        if entry.written:
            for base in entry.written:
                write(memories[base], entry)
            unread.heads.update(heads)
            return changed[0] if len(changed) == 1 else tuple(changed)
        result = rows.skipping_zeros(entry) or result
    unread.heads.update(heads)
    owners = {handle._value.base: handle for handle in lazy}

    def handle_of(value: Value) -> Handle:
        if value.base in owners:
            return _view(owners[value.base], value)
        return new_handle(value)

    return replaced(Value, handle_of, result)


def check_rule(op: internals.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises Unrecordable unless a plugin lets this call of a custom op run on slices of rows."""
    head = largest(heads_of(pending((args, kwargs))))
    if not all(memory_of(t) or is_real(t) for t in instances(torch.Tensor, (args, kwargs))):
        raise Unrecordable("one of its operands is not a plain, dense tensor")
    args, kwargs = replaced(Handle, lambda h: h._value if memory_of(h) else h, (args, kwargs))
    head.rules.rows(op, args, kwargs, head.shape[-1])


def _view(source: Any, value: Value) -> Handle:
    # A view is an inference tensor if its base is one, whatever the mode.
    if source.is_inference() == torch.is_inference_mode_enabled():
        return source._memory.handle(value)
    with torch.inference_mode(source.is_inference()):
        return source._memory.handle(value)


def _is_large(tensor: torch.Tensor, heads: frozenset[Head]) -> bool:
    return 0 not in tensor.stride() and not is_small(tensor, heads)


def _check_indices(op: internals.Op, args: Sequence[Any]) -> None:
    """An index that is out of range is an error at this op, and not when a result is read.

    On a GPU it is neither, and looking would wait for the device.
    """
    if op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        index, dim, ignored = args[1], min(1, args[0].dim() - 1), args[4]
    elif op.overloadpacket in (aten.gather, aten.index_select, aten.scatter, aten.scatter_add):
        index, dim, ignored = args[2], args[1], None
    else:
        return
    if not memory_of(index) and index.is_cpu and -args[0].dim() <= dim < args[0].dim():
        index, size = bare(index), args[0].shape[dim]
        with internals.plain_torch():
            is_outside = (index < 0) | (index >= size)
            if (is_outside if ignored is None else is_outside & (index != ignored)).any():
                raise Unrecordable

"""Makes the entries of the record: an op with its results, or a copy of a real operand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxgraft_lazy import internals
from fxgraft_lazy.layouts import Layout, Operand, outcome
from fxgraft_lazy.record import (
    SHRINK,
    Entry,
    Head,
    Result,
    Snapshot,
    Unrecordable,
    Value,
    instances,
    is_constant,
    largest,
    replaced,
)

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
_CANNOT_WAIT = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}
# A record that goes on from step to step, as a running average of logits would, must end somewhere.
_MAX_DEPTH = 1024
_MAX_SNAPSHOTS = 2
"""In units of the logits' bytes."""


def snapshot(
    tensor: torch.Tensor, heads: frozenset[Head], is_backward: bool = False, is_own: bool = False
) -> Value:
    """A copy, because neither a fused optimizer nor a write through ``.data`` leaves a sign.

    One that ``is_own`` is a copy already, which nothing else can reach.
    """
    with internals.plain_torch():
        repeated = _repeated(Layout.of(tensor))
        core = tensor[tuple(slice(1 if once else None) for once in repeated)]
        copy = Snapshot(core.detach() if is_own else core.clone(), largest(heads))
        result = Result(Layout.of(copy.tensor))
    value = Value(Entry(None, (), {}, [result], heads, is_backward, snapshot=copy))
    return call(aten.expand.default, value, list(tensor.shape)) if any(repeated) else value


def check_room(heads: frozenset[Head], tensors: Sequence[torch.Tensor]) -> None:
    """Raises Unrecordable if copies of these would make waiting dearer than computing."""
    size = sum(head.snapshot_bytes for head in heads)
    size += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
    if size > _MAX_SNAPSHOTS * largest(heads).nbytes:
        raise Unrecordable


def can_wait(op: internals.Op) -> bool:
    """Whether it is an ATen op that may as well run later, or twice, or not at all."""
    if op.namespace != "aten" or not _CANNOT_WAIT.isdisjoint(op.tags):
        return False
    # Batch norms update their statistics and do not say so. An ``out`` may be resized.
    return not any(a.is_out or a.name == "running_mean" for a in internals.schema(op).arguments)


def named(op: internals.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {a.name: item for a, item in zip(internals.schema(op).arguments, args)} | dict(kwargs)


def written(op: internals.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that the op changes in place."""
    if not internals.schema(op).is_mutable:
        return []
    given = named(op, args, kwargs)
    changed = (a for a in internals.schema(op).arguments if a.alias_info and a.alias_info.is_write)
    return instances(object, [given.get(argument.name) for argument in changed])


def call(op: internals.Op, *args: Any, **kwargs: Any) -> Value:
    """The result of an op on values that nothing has written to."""
    return Value(trace(op, args, kwargs)[0])


def trace(
    op: internals.Op,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    heads: frozenset[Head] = frozenset(),
    after: Sequence[Entry] = (),
    is_backward: bool = False,
) -> tuple[Entry, Any]:
    """Returns the entry, and what the op returns, with values for tensors. Raises Unrecordable."""
    if not is_constant((args, kwargs), Value):
        raise Unrecordable
    inputs = instances(Value, (args, kwargs))
    sources = [*(value.entry for value in inputs), *after]
    heads = heads.union(*(source.heads for source in sources))
    is_backward |= any(source.is_backward for source in sources)
    changed = written(op, args, kwargs)
    if any(source.depth >= _MAX_DEPTH for source in sources) or _overlaps(changed, inputs):
        raise Unrecordable
    operands = {id(value): Operand(position) for position, value in enumerate(inputs)}
    filled = replaced(Value, lambda value: operands[id(value)], (args, kwargs))
    if (found := outcome(op, filled[0], filled[1], [value.layout for value in inputs])) is None:
        raise Unrecordable
    devices = {value.layout.device for value in inputs if value.layout.rank}
    if devices and any(layout.device not in devices for layout in found.layouts):
        raise Unrecordable  # who moves a tensor to the CPU wants the device's memory back

    is_product = op.overloadpacket in _PRODUCTS and not is_backward
    results = [
        Result(layout, None, _is_wide(layout, inputs, heads, is_product))
        if owner is None
        else Result(layout, inputs[owner].base, inputs[owner].is_wide)
        for layout, owner in zip(found.layouts, found.owners)
    ]
    bases = [value.base for value in changed]
    entry = Entry(op, args, kwargs, results, heads, is_backward, bases, after)
    return entry, Value(entry) if found.kind is None else found.kind(entry.outputs)


def _overlaps(changed: Sequence[Value], inputs: Sequence[Value]) -> bool:
    """Whether a write might meet memory that it also reads or writes, which eager may refuse."""
    return any(
        any(_repeated(target.layout))
        or any(other.base == target.base and other.layout != target.layout for other in inputs)
        for target in changed
    )


def _repeated(layout: Layout) -> list[bool]:
    """For each dimension, whether it is expanded."""
    return [step == 0 and size > 1 for size, step in zip(layout.shape, layout.strides)]


def _is_wide(
    layout: Layout, inputs: Sequence[Value], heads: frozenset[Head], is_product: bool
) -> bool:
    logits, count = largest(heads), layout.numel
    if count < logits.shape[-1]:
        return False
    if wide := [value.layout.numel for value in inputs if value.is_wide]:
        return count * SHRINK > max(wide)
    if count >= logits.numel or (is_product and layout.shape[-1] == logits.shape[-1]):
        return True
    return count > SHRINK * max((value.base.layout.numel for value in inputs), default=0)

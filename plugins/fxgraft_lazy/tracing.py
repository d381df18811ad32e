"""Makes the entries of the record. An op is tried on fake tensors, to learn its results."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxgraft_lazy import internals
from fxgraft_lazy.record import (
    SHRINK,
    Entry,
    Head,
    Result,
    Snapshot,
    Unrecordable,
    Value,
    instances,
    largest,
    replaced,
)

aten = torch.ops.aten
_CONSTANTS = (bool, int, float, str, types.NoneType, Value)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
_CANNOT_WAIT = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}
# A record that goes on from step to step, as a running average of logits would, must end somewhere.
_MAX_DEPTH = 1024
_MAX_SNAPSHOTS = 2
"""In units of the logits' bytes."""


def snapshot(tensor: torch.Tensor, heads: frozenset[Head], is_backward: bool = False) -> Value:
    """A copy, because neither a fused optimizer nor a write through ``.data`` leaves a sign."""
    with internals.plain_torch():
        repeated = [step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride())]
        core = tensor[tuple(slice(1 if once else None) for once in repeated)]
        copy = Snapshot(core.clone(), largest(heads))
    with internals.faking():
        fake = torch.empty_strided(
            core.shape, copy.tensor.stride(), dtype=core.dtype, device=core.device
        )
    value = Value(Entry(None, (), {}, [Result(fake)], heads, is_backward, snapshot=copy))
    return call(aten.expand.default, value, list(tensor.shape)) if any(repeated) else value


def result_like(matmul: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor:
    """A meta tensor like the result of a matmul of real tensors, under the autocast that is on."""
    first = instances(torch.Tensor, args)[0]
    dtype, device = first.dtype, first.device.type
    if torch.is_autocast_enabled(device) and first.is_floating_point() and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    with internals.plain_torch():
        args, kwargs = replaced(
            torch.Tensor, lambda t: torch.empty(t.shape, dtype=dtype, device="meta"), (args, kwargs)
        )
        return matmul(*args, **kwargs)


def check_room(heads: frozenset[Head], tensors: Sequence[torch.Tensor]) -> None:
    """Raises Unrecordable if copies of these would make waiting dearer than computing."""
    size = sum(head.snapshot_bytes for head in heads)
    size += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
    if size > _MAX_SNAPSHOTS * largest(heads).logits.nbytes:
        raise Unrecordable


def can_wait(op: internals.Op) -> bool:
    """Whether running it later, or twice, or not at all, makes no difference to anything else."""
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
    if not all(isinstance(item, _CONSTANTS) for item in instances(object, (args, kwargs))):
        raise Unrecordable
    inputs = instances(Value, (args, kwargs))
    sources = [*(value.entry for value in inputs), *after]
    heads = heads.union(*(source.heads for source in sources))
    is_backward |= any(source.is_backward for source in sources)
    changed = written(op, args, kwargs)
    if any(source.depth >= _MAX_DEPTH for source in sources) or _overlaps(changed, inputs):
        raise Unrecordable
    fake_args, fake_kwargs = replaced(Value, lambda value: value.fake, (args, kwargs))
    try:
        with internals.faking():
            returned = op(*fake_args, **fake_kwargs)
    except Exception as error:  # it depends on the data, or it is an error in eager mode too
        raise Unrecordable from error
    fakes = instances(object, returned)
    devices = {value.fake.device for value in inputs if value.fake.dim()}
    for fake in fakes:
        if not (isinstance(fake, torch.Tensor) and internals.is_dense(fake)):
            raise Unrecordable
        if devices and fake.device not in devices:
            raise Unrecordable  # who moves a tensor to the CPU wants the device's memory back
    if not fakes:
        raise Unrecordable

    owners = {internals.address(value.fake): value for value in inputs}
    results = []
    for fake in fakes:
        if owner := owners.get(internals.address(fake)):
            results.append(Result(fake, owner.base, owner.is_wide))
        else:
            is_product = op.overloadpacket in _PRODUCTS and not is_backward
            results.append(Result(fake, None, _is_wide(fake, inputs, heads, is_product)))
    bases = [value.base for value in changed]
    entry = Entry(op, args, kwargs, results, heads, is_backward, bases, after)
    values = dict(zip(map(id, fakes), entry.outputs))
    return entry, replaced(torch.Tensor, lambda fake: values[id(fake)], returned)


def _overlaps(changed: Sequence[Value], inputs: Sequence[Value]) -> bool:
    """Whether a write might meet memory that it also reads or writes, which eager may refuse."""

    def layout(value: Value) -> Any:
        return value.fake.shape, value.fake.stride(), value.fake.storage_offset()

    return any(
        any(step == 0 and size > 1 for size, step in zip(*layout(target)[:2]))
        or any(other.base == target.base and layout(other) != layout(target) for other in inputs)
        for target in changed
    )


def _is_wide(
    fake: torch.Tensor, inputs: Sequence[Value], heads: frozenset[Head], is_product: bool
) -> bool:
    logits, count = largest(heads).logits, fake.numel()
    if count < logits.shape[-1]:
        return False
    if wide := [value.fake.numel() for value in inputs if value.is_wide]:
        return count * SHRINK > max(wide)
    if count >= logits.numel() or (is_product and fake.shape[-1] == logits.shape[-1]):
        return True
    return count > SHRINK * max((value.base.fake.numel() for value in inputs), default=0)

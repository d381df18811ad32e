"""Computes pending tensors: small results and gradients in one compiled pass, or else all."""

from __future__ import annotations

import os
import threading
import traceback
import weakref
from collections.abc import Iterable, Sequence

import torch

import fxgraft
from fxgraft.graph import closure
from fxgraft_lazy import internals, program
from fxgraft_lazy.handles import Handle, Memory, lock, memory_of
from fxgraft_lazy.record import SHRINK, Entry, Head, Value, is_small, largest, needed, replaced

_NOT_THE_USERS = tuple(os.path.dirname(module) + os.sep for module in (torch.__file__, __file__))


class _Unread(threading.local):
    def __init__(self) -> None:
        self.heads: weakref.WeakSet[Head] = weakref.WeakSet()


unread = _Unread()
"""The heads that may have small results pending. Each holds a copy of the weights until then."""


def compute(handles: Iterable[Handle], use: str, why: str = "") -> None:
    """Give these tensors their values. ``use`` names what needs them, and ``why`` its reason."""
    with lock:
        # The largest first. If that stores everything, the small ones need no pass of their own.
        for handle in sorted(handles, key=_size, reverse=True):
            if (memory := memory_of(handle)) is None:
                continue
            if not memory.last.is_heavy:
                _replay([memory])
            elif memory.is_awaited or is_small(memory.base.layout, memory.heads):
                _run_pass([memory, *filter(_is_due, _heavy(memory.heads))])
            else:
                store(memory.heads, use, why)


def _size(handle: Handle) -> int:
    memory = memory_of(handle)
    return 0 if memory is None else memory.base.layout.numel


def compute_unread() -> None:
    """Compute the small results of earlier steps, so that they let go of their weights."""
    with lock:
        while unread.heads:
            heads = frozenset([unread.heads.pop()])
            memories = _heavy(heads)
            due = list(filter(_is_due, memories))
            # A few rows that the program has kept are small too, unless they add up.
            rows = [m for m in memories if m not in due and is_small(m.base.layout, heads)]
            count = sum(memory.base.layout.numel for memory in rows)
            if 2 * SHRINK * count <= largest(heads).numel:
                due += rows
            if due:
                _run_pass(due)


def _heavy(heads: Iterable[Head]) -> list[Memory]:
    return [memory for head in heads for memory in head.pending if memory.last.is_heavy]


def _is_due(memory: Memory) -> bool:
    """Whether it joins any pass. Wide values do not, or all that autograd saved would be stored."""
    is_summary = not memory.base.is_wide and is_small(memory.base.layout, memory.heads)
    return is_summary or memory.is_awaited


def _run_pass(memories: Sequence[Memory]) -> None:
    memories = _in_order(memories)
    heads = frozenset().union(*(memory.heads for memory in memories))
    entries = needed(memory.last for memory in memories)
    try:
        with internals.plain_torch():
            tensors = program.run(entries, [m.base for m in memories], largest(heads).options)
    except program.NotCompiled as error:
        store(heads, f"a record that cannot be compiled ({error})")
    else:
        _fill(memories, tensors, entries)


def store(heads: frozenset[Head], use: str, why: str = "") -> None:
    """Compute whatever descends from these heads as eager mode does, and say so."""
    found = closure(heads, lambda head: (h for memory in head.pending for h in memory.heads))
    _replay(_in_order(memory for head in found for memory in head.pending), is_last=True)
    for head in found:
        head.is_stored = True
    report_whole(largest(heads), use, why)


def report_whole(head: Head, use: str, why: str = "") -> None:
    frames = (
        f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(_NOT_THE_USERS)
    )
    source = next((f"{frame.filename}:{frame.lineno}" for frame in frames), "")
    shape, size = list(head.shape), head.nbytes
    message = f"computed the logits {shape} of {size / 2**20:.1f} MiB whole, for {use}"
    message += f": {why}" if why else ""
    data = {"op": use, "bytes": size}
    fxgraft.Remark("lazy", "declined", message, source, stage="run", data=data).publish()


def _in_order(memories: Iterable[Memory]) -> list[Memory]:
    return sorted(set(memories), key=lambda memory: (memory.base.entry.serial, memory.base.index))


def _replay(memories: Sequence[Memory], is_last: bool = False) -> None:
    """Run entries one by one. If nothing will need them again, snapshots are used with no copy."""
    entries, wanted = needed(memory.last for memory in memories), [m.base for m in memories]
    last_use = {value: entry for entry in entries for value in (*entry.outputs, *entry.inputs)}
    changed = {base for entry in entries for base in entry.written}
    tensors: dict[Value, torch.Tensor] = {}
    with internals.plain_torch():
        for entry in entries:
            if entry.snapshot is not None:
                copy = entry.snapshot.tensor
                tensors[Value(entry)] = copy.clone() if Value(entry) in changed else copy
                continue
            args, kwargs = replaced(Value, tensors.__getitem__, (entry.args, entry.kwargs))
            results = entry.op(*args, **kwargs)
            for value in entry.outputs:
                result = results if isinstance(results, torch.Tensor) else results[value.index]
                tensors[value] = _laid_out(result, value) if value.base == value else result
            del args, kwargs, results, result
            for value in {*entry.inputs, *entry.outputs}:
                if last_use[value] is entry and value not in wanted:
                    del tensors[value]
    _fill(memories, [tensors[value] for value in wanted], () if is_last else entries)


def _fill(
    memories: Sequence[Memory], tensors: Sequence[torch.Tensor], entries: Sequence[Entry]
) -> None:
    """No two share a storage, and none shares that of a snapshot among ``entries``."""
    with internals.plain_torch():
        taken = {internals.address(e.snapshot.tensor) for e in entries if e.snapshot is not None}
        for memory, tensor in zip(memories, tensors):
            is_shared = internals.address(tensor) in taken
            taken.add(internals.address(tensor))
            memory.fill(_laid_out(tensor, memory.base, must_copy=is_shared))


def _laid_out(tensor: torch.Tensor, value: Value, must_copy: bool = False) -> torch.Tensor:
    """With the strides that were promised when it was recorded, on which its views rely."""
    shape, strides, _, dtype, _ = value.layout
    steps = zip(shape, strides, tensor.stride())
    is_alike = all(size == 1 or promised == step for size, promised, step in steps)
    if is_alike and not (must_copy or tensor.storage_offset()) and tensor.dtype == dtype:
        return tensor
    return tensor.new_empty_strided(shape, strides, dtype=dtype).copy_(tensor)

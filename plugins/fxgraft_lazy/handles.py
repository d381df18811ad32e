"""The tensor objects that stand for values of the record, and the memory that they would share."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fxgraft_lazy import internals
from fxgraft_lazy.record import Entry, Head, Value, instances, largest

lock = threading.RLock()
"""Held while the record grows or is run."""


class Handle(torch.Tensor):
    """A tensor that is pending, with no storage, until its memory is filled."""

    _value: Value
    _memory: Memory | None = None
    """None once it is computed."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError


class Memory:
    """The storage that a pending tensor and its views would share. It lives as long as they do."""

    def __init__(self, base: Value) -> None:
        self.base = base
        self.last: Entry = base.entry
        """The entry that made it, or that wrote to it last."""
        self.is_awaited = False
        """Whether it is a gradient that has reached a real tensor."""
        self._handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        self.written_by(base.entry)

    @property
    def heads(self) -> frozenset[Head]:
        return self.last.heads

    def written_by(self, entry: Entry) -> None:
        self.last = entry
        for head in entry.heads:
            head.pending.add(self)

    def move(self, base: Value, moved: Callable[[Value], Value]) -> None:
        """From now on it holds ``base``, and each tensor stands for what ``moved`` gives."""
        handles = list(self._handles.values())
        for handle, value in zip(handles, [moved(handle._value) for handle in handles]):
            handle._value = value
        self.base = base
        self.written_by(base.entry)

    def handle(self, value: Value) -> Handle:
        """A new tensor for a value in this memory."""
        handle = internals.blank(Handle, *value.layout)
        handle.__class__ = largest(self.heads).kind
        handle._value, handle._memory = value, self
        self._handles[id(handle)] = handle
        return handle

    def fill(self, base: torch.Tensor) -> None:
        """``base`` has the layout of ``self.base``, and a storage of its own."""
        for head in self.heads:
            head.pending.discard(self)
        for handle in list(self._handles.values()):
            internals.give_storage(handle, base.untyped_storage())
            del handle._value, handle._memory


def new_handle(value: Value) -> Handle:
    return Memory(value.base).handle(value)


def memory_of(item: Any) -> Memory | None:
    """None for anything but a pending tensor."""
    return item._memory if isinstance(item, Handle) else None


def pending(nested: Any) -> list[Handle]:
    return [handle for handle in instances(Handle, nested) if handle._memory is not None]


def heads_of(handles: list[Handle]) -> frozenset[Head]:
    return frozenset().union(*(m.heads for m in map(memory_of, handles) if m is not None))


def is_real(tensor: torch.Tensor) -> bool:
    """Whether it has values of its own, which a snapshot can copy."""
    is_computed = isinstance(tensor, Handle) and tensor._memory is None
    is_plain = is_computed or type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and internals.is_dense(tensor) and not tensor.is_meta


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a real tensor, for use below autograd."""
    return internals.bare_alias(tensor) if isinstance(tensor, Handle) else tensor


def plain(handle: Handle) -> torch.Tensor:
    """A computed tensor as a plain view of itself, through which gradients and writes reach it."""
    with internals.without_overrides(), torch.enable_grad():
        return torch.ops.aten.alias.default(handle)

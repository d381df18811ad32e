"""The record of what has been done to lazy tensors: ops, views and writes among them.

Running its entries in order on real tensors gives what eager mode would have. It knows nothing of
autograd, whose backward is just more ops. An entry refers only to earlier ones, so whatever no
pending tensor needs is freed at once, the copy of the weights too.
"""

from __future__ import annotations

import itertools
import math
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxgraft.graph import closure
from fxgraft_lazy.layouts import Layout

SHRINK = 8
"""A result this many times smaller than what it was made from is a summary, and cheap to store."""

_CONSTANTS = (bool, int, float, str, types.NoneType)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_serials = itertools.count()


class Unrecordable(Exception):
    """The op must run now. Its text, if it has one, tells the user why."""


@dataclass(eq=False)
class Head:
    """One run of a matmul that makes logits."""

    kind: type[Any]
    """The class of its lazy tensors."""
    options: Mapping[str, Any]
    """Those of the compile that it was taken from."""
    rules: Any
    """The ``Rules`` of that compile's plugins."""
    shape: tuple[int, ...]
    itemsize: int
    rank: int
    """Autograd's, at the matmul."""
    pending: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    """The memory of the lazy tensors that descend from it and are still alive."""
    gates: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    snapshot_bytes: int = 0
    is_stored: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize


class Snapshot:
    """A real operand as it was when it was used. It counts against a head while it lives."""

    def __init__(self, tensor: torch.Tensor, head: Head) -> None:
        self.tensor, self._head = tensor, head
        self._bytes = tensor.untyped_storage().nbytes()
        head.snapshot_bytes += self._bytes

    def __del__(self) -> None:
        self._head.snapshot_bytes -= self._bytes


@dataclass(eq=False)
class Result:
    layout: Layout
    base: Value | None = None
    """For a view, the value that its memory was made as."""
    is_wide: bool = False
    """Whether it is like rows of the logits, so that all such values together may be as large."""


@dataclass(eq=False)
class Entry:
    op: Any
    """None for a snapshot."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: Sequence[Result]
    heads: frozenset[Head]
    is_backward: bool = False
    written: Sequence[Value] = ()
    """The bases of the values that it changes in place."""
    after: Sequence[Entry] = ()
    """The last writes to the memory of its inputs."""
    snapshot: Snapshot | None = None
    picked: list[tuple[int, torch.Tensor, weakref.ref[Entry]]] = field(default_factory=list)
    """Rows that have been recorded by themselves, each with their result's index and numbers."""

    def __post_init__(self) -> None:
        self.serial = next(_serials)
        self.inputs: list[Value] = instances(Value, (self.args, self.kwargs))
        self.sources = [*(value.entry for value in self.inputs), *self.after]
        self.depth: int = 1 + max((source.depth for source in self.sources), default=0)
        self.is_heavy: bool = any(result.is_wide for result in self.results) or any(
            source.is_heavy for source in self.sources
        )
        """Whether running it needs a wide value."""

    @property
    def outputs(self) -> list[Value]:
        return [Value(self, index) for index in range(len(self.results))]


@dataclass(frozen=True)
class Value:
    entry: Entry
    index: int = 0

    @property
    def layout(self) -> Layout:
        return self.entry.results[self.index].layout

    @property
    def base(self) -> Value:
        return self.entry.results[self.index].base or self

    @property
    def is_wide(self) -> bool:
        return self.entry.results[self.index].is_wide


def largest(heads: Iterable[Head]) -> Head:
    return max(heads, key=lambda head: (head.numel, -head.rank))


def is_small(tensor: torch.Tensor | Layout, heads: Iterable[Head]) -> bool:
    return math.prod(tensor.shape) * SHRINK <= largest(heads).numel


def needed(last: Iterable[Entry]) -> list[Entry]:
    """These entries and all that they depend on, in program order."""
    return sorted(closure(last, lambda entry: entry.sources), key=lambda entry: entry.serial)


def is_constant(arguments: Any, tensors: Any) -> bool:
    """Whether source code can spell these arguments, but for those of the type ``tensors``."""
    kinds = (*_CONSTANTS, *_TORCH_CONSTANTS, tensors)
    return all(isinstance(item, kinds) for item in instances(object, arguments))


def replaced(kind: Any, replace: Callable[[Any], Any], nested: Any) -> Any:
    """A call's arguments, with each item of this type replaced."""
    if isinstance(nested, kind):
        return replace(nested)
    if isinstance(nested, list):
        return [replaced(kind, replace, item) for item in nested]
    if type(nested) is tuple:
        return tuple(replaced(kind, replace, item) for item in nested)
    if isinstance(nested, dict):
        return {name: replaced(kind, replace, item) for name, item in nested.items()}
    return nested


def instances(kind: Any, nested: Any) -> list[Any]:
    """Each distinct item of this type among a call's arguments or results."""
    found: dict[int, Any] = {}
    _collect(kind, nested, found)
    return list(found.values())


def _collect(kind: Any, nested: Any, found: dict[int, Any]) -> None:
    if isinstance(nested, (list, tuple, dict)):
        for item in nested.values() if isinstance(nested, dict) else nested:
            _collect(kind, item, found)
    elif isinstance(nested, kind):
        found.setdefault(id(nested), nested)

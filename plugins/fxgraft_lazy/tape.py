"""The record of what has been done to lazy tensors: calls in program order, views and writes too.

Running the calls one by one on real tensors gives exactly what eager mode would have.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fxgraft.graph import Mode

SHRINK = 8
"""A result this many times smaller than the logits is cheap to store."""


class Rows(enum.Enum):
    """Where each row of a call's result comes from, a row being its last dimension."""

    MIXED = enum.auto()
    PRODUCT = enum.auto()
    """That row of one operand, times a matrix."""
    COPIED = enum.auto()
    """That row of its input, in another shape perhaps."""
    MAPPED = enum.auto()
    """A function of that row of each lazy input."""


@dataclass(eq=False)
class Storage:
    """The memory that a value and its views would share."""

    numel: int
    sources: dict[Value, None] = field(default_factory=dict)
    """The snapshots that its gradient flows to."""


@dataclass(eq=False)
class Value:
    fake: torch.Tensor
    storage: Storage
    snapshot: torch.Tensor | None = None
    """For a real operand: a copy as it was at the call, with its place in the autograd graph."""


@dataclass(eq=False)
class Entry:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    mode: Mode
    result: Any
    """A value, a sequence of values, or None."""
    written: set[Storage]
    rows: Rows

    def __post_init__(self) -> None:
        self.inputs = instances(Value, (self.args, self.kwargs))
        self.outputs = [v for v in instances(Value, self.result) if v not in self.inputs]


@dataclass(eq=False)
class Tape:
    options: Mapping[str, Any]
    """Those of the compile that returned the logits."""
    logits: torch.Tensor
    """A fake tensor like them."""
    entries: list[Entry] = field(default_factory=list)
    handles: list[tuple[weakref.ref[torch.Tensor], Value]] = field(default_factory=list)
    """The tensors that stand for values. One that the program has dropped is never computed."""
    computed: list[tuple[weakref.ref[torch.Tensor], Value, int]] = field(default_factory=list)
    """The small results that have become plain tensors, each with its version at the time."""
    snapshot_bytes: int = 0

    def is_large(self, value: Value) -> bool:
        return value.storage.numel * SHRINK > self.logits.numel()

    def live(self) -> list[tuple[torch.Tensor, Value]]:
        pairs = ((reference(), value) for reference, value in self.handles)
        return [(handle, value) for handle, value in pairs if handle is not None]


def needed(entries: Sequence[Entry], wanted: Iterable[Value]) -> list[Entry]:
    """The entries that make the wanted values, or write to memory that these are made from."""
    values = set(wanted)
    storages = {value.storage for value in values}
    found = []
    for entry in reversed(entries):
        if not (values.isdisjoint(entry.outputs) and storages.isdisjoint(entry.written)):
            found.append(entry)
            values.update(entry.inputs)
            storages.update(value.storage for value in entry.inputs)
    return found[::-1]


def instances(kind: type, nested: Any) -> list[Any]:
    """Each distinct item of this type among a call's arguments."""
    found: dict[int, Any] = {}
    map_aggregate(nested, lambda item: isinstance(item, kind) and found.setdefault(id(item), item))
    return list(found.values())


def replaced(kind: type, replace: Callable[[Any], Any], nested: Any) -> Any:
    return map_aggregate(nested, lambda item: replace(item) if isinstance(item, kind) else item)

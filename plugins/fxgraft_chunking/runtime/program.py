"""A loop's body as data: op names and arguments, in JSON, so that it can sit in a cached graph."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch

VERSION = 1
LEFT_TRANSPOSED = "left_transposed_mm"
"""``a.T @ b``: a matmul that sums over the rows of both its operands."""
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Ref:
    """An input or an earlier step, by its position among the steps."""

    step: int


@dataclass(frozen=True)
class Rows:
    """The number of rows in the block, times ``factor``."""

    factor: int = 1


@dataclass(frozen=True)
class Size:
    """One of the sizes that the loop op is given."""

    position: int


@dataclass
class Step:
    """A call of ``op``, or one of two kinds of input, whose arguments index the op's tensors.

    "whole" is a tensor as it is. "block" is the chunk's rows of one or, given a second tensor,
    the rows that the chunk's entries in that one pick.
    """

    op: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_input(self) -> bool:
        return self.op in ("block", "whole")

    def reads(self) -> list[int]:
        leaves = torch.utils._pytree.tree_leaves((self.args, self.kwargs))
        return [leaf.step for leaf in leaves if isinstance(leaf, Ref)]


@dataclass
class Result:
    step: int
    join: Literal["rows", "sum", "amax", "amin"]
    shape: list[Any]
    """For "rows", without the first dimension."""
    dtype: torch.dtype
    exact: bool = False
    """A 16-bit matmul whose product is rounded again later, and so must not be rounded here."""


@dataclass
class Program:
    steps: list[Step] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    def dumps(self) -> str:
        parts = [[list(vars(item).values()) for item in items] for items in vars(self).values()]
        return json.dumps([VERSION, *parts], default=_encode, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def loads(text: str) -> Program:
    version, steps, results = json.loads(text, object_hook=_decode)
    if version != VERSION:
        raise ValueError(f"this loop has format {version}, not {VERSION}. Compile the model again.")
    return Program([Step(*step) for step in steps], [Result(*result) for result in results])


def op_name(target: Any) -> str:
    return "getitem" if target is operator.getitem else str(target)


@functools.cache
def op_named(name: str) -> Any:
    own = {"getitem": operator.getitem, LEFT_TRANSPOSED: lambda a, b: a.T @ b}
    return own.get(name) or operator.attrgetter(name)(torch.ops)


def resolve(argument: Any, values: Any, rows: Any, sizes: Sequence[Any]) -> Any:
    """An argument with its references replaced by what they stand for."""
    if isinstance(argument, list):
        return [resolve(item, values, rows, sizes) for item in argument]
    if isinstance(argument, Ref):
        return values[argument.step]
    if isinstance(argument, Rows):
        return rows * argument.factor
    return sizes[argument.position] if isinstance(argument, Size) else argument


def run_step(step: Step, values: Any, rows: Any, sizes: Sequence[Any]) -> Any:
    kwargs = {name: resolve(item, values, rows, sizes) for name, item in step.kwargs.items()}
    return op_named(step.op)(*resolve(step.args, values, rows, sizes), **kwargs)


_MARKERS = {f"${kind.__name__}": kind for kind in (Ref, Rows, Size)}


def _encode(item: Any) -> Any:
    if isinstance(item, (Ref, Rows, Size)):
        return {f"${type(item).__name__}": next(iter(asdict(item).values()))}
    if isinstance(item, _NAMED):
        return {"$torch": str(item).removeprefix("torch.")}
    if isinstance(item, torch.device):
        return {"$device": str(item)}
    raise TypeError(f"an argument of type {type(item).__name__} cannot be stored")


def _decode(item: dict[str, Any]) -> Any:
    for tag, content in item.items():
        if tag in _MARKERS:
            return _MARKERS[tag](content)
        if tag in ("$torch", "$device"):
            return getattr(torch, content) if tag == "$torch" else torch.device(content)
    return item

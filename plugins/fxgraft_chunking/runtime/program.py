"""A loop's body as data: op names and arguments, in JSON, so that it can sit in a cached graph."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Literal

import torch

from fxgraft.graph import decode, encode
from fxgraft_chunking.internals import tree_leaves
from fxgraft_chunking.runtime.joins import partial_softmax

VERSION = 3
LEFT_TRANSPOSED = "left_transposed_mm"
"""``a.T @ b``: a matmul that sums over the rows of both its operands."""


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
class Instruction:
    """A call of ``op``, or an input, whose arguments are positions in the loop op's ``tensors``.

    The input "whole" is ``tensors[i]``. The input "block" is ``tensors[i][chunk]`` or, with two
    arguments, ``tensors[i][tensors[j][chunk]]``.
    """

    op: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_input(self) -> bool:
        return self.op in ("block", "whole")

    def reads(self) -> list[int]:
        leaves = tree_leaves((self.args, self.kwargs))
        return [leaf.step for leaf in leaves if isinstance(leaf, Ref)]


@dataclass
class Result:
    step: int
    join: Literal["rows", "sum", "amax", "amin", "logsumexp"]
    shape: list[Any]
    """For "rows", without the first dimension."""
    dtype: torch.dtype
    exact: bool = False
    """A 16-bit matmul whose product is rounded again later, and so must not be rounded here."""
    for_backward: bool = False
    """A gradient that the forward computes ahead of time, and only saves."""
    fill: int = 0
    """What a row that is skipped gets."""
    is_residual: bool = False
    """It holds what rounding took from the step's other result. See ``rounding``."""

    def full_shape(self, rows: Any, sizes: Sequence[Any]) -> list[Any]:
        return [rows] * (self.join == "rows") + resolve(self.shape, None, rows, sizes)


@dataclass
class Program:
    steps: list[Instruction] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    live_rows: list[int] = field(default_factory=list)
    """If rows may be skipped: where in ``tensors`` the two results of the op ``live_rows`` are."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The user's Inductor options, for the kernel."""

    def dumps(self) -> str:
        """Raises TypeError for an argument that has no JSON form."""
        save = functools.partial(encode, default=_encode_reference)
        steps = [
            [s.op, save(s.args), {k: save(v) for k, v in s.kwargs.items()}] for s in self.steps
        ]
        results = [save(list(vars(result).values())) for result in self.results]
        parts = [VERSION, steps, results, self.live_rows, self.settings]
        return json.dumps(parts, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def loads(text: str) -> Program:
    version, steps, results, *rest = json.loads(text)
    if version not in range(1, VERSION + 1):
        raise ValueError(f"this loop has format {version}, not {VERSION}. Compile the model again.")
    load = functools.partial(decode, readers=_READERS)
    return Program(
        [
            Instruction(op, load(args), {k: load(v) for k, v in kw.items()})
            for op, args, kw in steps
        ],
        [Result(*load(result)) for result in results],
        *rest,
    )


@functools.lru_cache(maxsize=256)
def without_gradients(text: str) -> str:
    """The same loop, with only the results that the forward itself needs."""
    program = loads(text)
    return replace(program, results=[r for r in program.results if not r.for_backward]).dumps()


def op_name(target: Any) -> str:
    return "getitem" if target is operator.getitem else str(target)


@functools.cache
def op_named(name: str) -> Any:
    own: dict[str, Any] = {"getitem": operator.getitem, LEFT_TRANSPOSED: lambda a, b: a.T @ b}
    own["fxgraft_chunking.max_and_sum.default"] = partial_softmax  # so that Inductor can fuse it
    return own.get(name) or operator.attrgetter(name)(torch.ops)


def resolve(argument: Any, values: Any, rows: Any, sizes: Sequence[Any]) -> Any:
    """An argument with its references replaced by what they stand for."""
    if isinstance(argument, (list, tuple)):
        return [resolve(item, values, rows, sizes) for item in argument]
    if isinstance(argument, Ref):
        return values[argument.step]
    if isinstance(argument, Rows):
        return rows * argument.factor
    return sizes[argument.position] if isinstance(argument, Size) else argument


def run_step(step: Instruction, values: Any, rows: Any, sizes: Sequence[Any]) -> Any:
    kwargs = {name: resolve(item, values, rows, sizes) for name, item in step.kwargs.items()}
    return op_named(step.op)(*resolve(step.args, values, rows, sizes), **kwargs)


def _encode_reference(item: Any) -> Any:
    is_reference = isinstance(item, (Ref, Rows, Size))
    return {f"${type(item).__name__}": astuple(item)[0]} if is_reference else None


_READERS: dict[str, Any] = {f"${kind.__name__}": kind for kind in (Ref, Rows, Size)}
_READERS |= {"$torch": functools.partial(getattr, torch), "$device": torch.device}  # format 1

"""Writes entries of the record as the source of a Python function.

One function should serve every step. So its numbers are arguments, which Dynamo makes dynamic once
they have changed, and a size is written as that of an earlier tensor, so that a pass can tell which
dimensions are the same rows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fxgraft.graph import is_custom_op
from fxgraft_lazy import internals
from fxgraft_lazy.record import Entry, Value, instances
from fxgraft_lazy.tracing import named

aten = torch.ops.aten
_SIZES = {"size", "sizes", "input_sizes", "shape", "stride"}
_FIXED = {"dim", "dims", "dim0", "dim1", "dim2", "reduction", "step"}
_RESHAPES = {aten.view, aten._unsafe_view}
_MAX_GUESSES = 64


class Habits:
    """What the runs of one record have shown about its numbers, each by its argument's name."""

    def __init__(self) -> None:
        self._floats: dict[str, str | None] = {}
        self._sizes: dict[str, list[str]] = {}

    def is_changing(self, name: str, number: float) -> bool:
        if self._floats.setdefault(name, repr(number)) != repr(number):
            self._floats[name] = None
        return self._floats[name] is None

    def equal_to(self, name: str, size: int, earlier: dict[str, int]) -> str | None:
        """The first of the ``earlier`` sizes that has been equal to this one in every run."""
        guesses = (text for text in self._sizes.get(name, earlier) if earlier[text] == size)
        self._sizes[name] = list(itertools.islice(guesses, _MAX_GUESSES))
        return next(iter(self._sizes[name]), None)


class Source:
    """With no ``habits``, the text is the same whatever the numbers are, and names the record."""

    def __init__(
        self, entries: Sequence[Entry], outputs: Sequence[Value], habits: Habits | None = None
    ) -> None:
        self.arguments: dict[str, Any] = {}
        self._habits = habits
        self._names: dict[Value, str] = {}
        self._sizes = {"1": 1, "-1": -1}
        changed = {base for entry in entries for base in entry.written}
        lines = []
        for entry in entries:
            if entry.snapshot is None:
                lines.append(self._statement(entry))
                continue
            name, tensor = self._name(Value(entry)), entry.snapshot.tensor
            self.arguments[name] = tensor
            lines.append(f"# {name}: {tensor.dtype} of rank {tensor.dim()} on {tensor.device}")
            if Value(entry) in changed:
                lines.append(f"{name} = {name}.clone()")
        lines.append(f"return {self._text(list(outputs))}")
        self.text = "\n    ".join([f"def NAME({', '.join(self.arguments)}):", *lines]) + "\n"

    def _name(self, value: Value) -> str:
        name = self._names[value] = f"v{len(self._names)}"
        self._sizes |= {f"{name}.shape[{dim}]": size for dim, size in enumerate(value.layout.shape)}
        return name

    def _statement(self, entry: Entry) -> str:
        given = named(entry.op, entry.args, entry.kwargs)
        texts = {name: self._argument(entry, name, item) for name, item in given.items()}
        op, cast = entry.op, ""
        for name, item in given.items():
            is_float = isinstance(item, float)
            if not (is_float and self._habits and self._habits.is_changing(texts[name], item)):
                continue
            # Dynamo compiles most ops again for each new float. In a tensor it is just data.
            if (holder := _holder(entry, item)) is not None and _taking_a_tensor(op, name):
                op, self.arguments[texts[name]] = _taking_a_tensor(op, name), holder
                cast = "" if entry.written else f".to({entry.results[0].layout.dtype})"
        listed = list(texts.values())[: len(entry.args)]
        listed += [f"{name}={texts[name]}" for name in entry.kwargs]
        names = ", ".join(map(self._name, entry.outputs))
        returns = internals.schema(op).returns
        is_list = isinstance(returns[0].type, torch.ListType) or len(returns) > 1
        function = f"torch.ops.{op}" if is_custom_op(op) else op
        statement = f"{f'[{names}]' if is_list else names} = {function}({', '.join(listed)}){cast}"
        # A pass that splits the rows must know which matmuls are the backward's.
        notes = {"replaces_eager": True} | ({"phase": "backward"} if entry.is_backward else {})
        return f"with annotate({notes}): {statement}"

    def _argument(self, entry: Entry, name: str, item: Any) -> str:
        if instances((Value, float), item):  # a custom op may give any name to any argument
            return self._text(item)
        if name in _FIXED:
            return repr(item)
        if name not in _SIZES or not isinstance(item, (list, tuple)):
            return self._text(item)
        if 0 in item:
            return repr(list(item))
        names = list(map(self._text, item))
        if self._habits is not None:
            texts = [self._habits.equal_to(n, size, self._sizes) for n, size in zip(names, item)]
            if entry.op.overloadpacket in _RESHAPES and None in texts and -1 not in item:
                texts[texts.index(None)] = "-1"
            names = [text or name for text, name in zip(texts, names)]
        return f"[{', '.join(names)}]"

    def _text(self, item: Any) -> str:
        if isinstance(item, Value):
            return self._names[item]
        if isinstance(item, (list, tuple)):
            return f"[{', '.join(map(self._text, item))}]"
        if isinstance(item, (int, float)) and not isinstance(item, bool):
            name = f"{'n' if isinstance(item, int) else 'f'}{len(self.arguments)}"
            self.arguments[name] = item
            return name
        return f"torch.{item!r}" if isinstance(item, torch.device) else repr(item)


def _holder(entry: Entry, number: float) -> torch.Tensor | None:
    """A tensor that the op would treat as it does this number, but for its result's dtype."""
    first, result = next(iter(entry.args), None), entry.results[0].layout
    if not (isinstance(first, Value) and first.layout.dtype.is_floating_point):
        return None
    if not (first.layout.rank or result.dtype.is_floating_point):
        return None  # two scalars would be compared in the wider of their dtypes
    dtype = torch.promote_types(
        result.dtype, torch.promote_types(first.layout.dtype, torch.float32)
    )
    return torch.full((), number, dtype=dtype, device=result.device)


@functools.cache
def _taking_a_tensor(op: internals.Op, name: str) -> Any:
    """The overload that is like ``op`` and takes a tensor as this argument, if there is one."""
    if is_custom_op(op):
        return None  # nothing says that its overloads compute the same

    def signature(overload: internals.Op) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in internals.schema(overload).arguments]

    packet = op.overloadpacket
    wanted = [(other, "Tensor" if other == name else kind) for other, kind in signature(op)]
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((overload for overload in overloads if signature(overload) == wanted), None)

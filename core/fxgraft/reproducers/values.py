"""Extends the graph codec to metadata: tensors, symbols and named objects."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import enum
import functools
import math
import operator
import types
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, NoReturn

import torch

from fxgraft.graph import decode, encode
from fxgraft.graph.frozen import Ref
from fxgraft.graph.sizes import SYMBOLIC, size_hint
from fxgraft.inductor import saving
from fxgraft.inductor.internals.ops import HigherOrderOperator, OpOverload
from fxgraft.reproducers.calls import is_harmless
from fxgraft.reproducers.imports import MOVED, Importer, Unsavable, name_of


class Encoder:
    def __init__(self) -> None:
        self.symbols: dict[str, int | None] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, OpOverload) and (module := saving.defining_module(value)):
            return {"op": [str(value), module]}
        return encode(value, self._other)

    def _other(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return {"enum": [name_of(type(value)), value.name]}
        if isinstance(value, (int, str)):
            return value  # of a subclass, which JSON writes as its base
        if isinstance(value, Ref):
            return {"node": value.name}
        if isinstance(value, PurePath):
            return str(value)
        if isinstance(value, torch.Tensor):
            return {"tensor": self._tensor(value)}
        if isinstance(value, SYMBOLIC):
            self.symbols |= saving.symbol_hints(value)
            return {"symbolic": [str(value.node.expr), self(size_hint(value))]}
        if isinstance(value, HigherOrderOperator):
            return {"higher_order_op": value.name()}
        if value is ...:
            return {"import": "builtins:Ellipsis"}
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", None)
            return self._record(value, fields) if fields else self(tuple(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._record(value, [f.name for f in dataclasses.fields(value) if f.init])
        if isinstance(value, types.SimpleNamespace):
            return self._record(value, list(vars(value)))
        return {"import": name_of(value)}

    def _tensor(self, value: torch.Tensor) -> dict[str, Any]:
        """What a tensor is like, and none of its numbers."""
        if value.layout != torch.strided:
            raise Unsavable(f"a tensor has the layout {value.layout}")
        return {
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": str(value.device),
            "shape": self(list(value.shape)),
            "strides": self(list(value.stride())),
            "grad": ("leaf" if value.is_leaf else "computed") if value.requires_grad else None,
        }

    def _record(self, value: Any, fields: list[str]) -> dict[str, Any]:
        content = {name: self(getattr(value, name)) for name in fields}
        return {"record": [name_of(type(value)), content]}


class Missing(Exception):
    """The file names something that this replay cannot find, or must not call."""

    def __init__(self, name: str, module: str | None = None) -> None:
        super().__init__(name)
        self.name, self.module = name, module
        """The module would supply it, if ``--plugin`` named that."""


class Decoder:
    """Calls nothing that the file names. Tensors come back as fake ones."""

    def __init__(self, importer: Importer, symbols: Mapping[str, int | None]) -> None:
        self._find, self.mode = importer, saving.new_fake_mode()
        self._symbols = {n: saving.new_symbol(self.mode, n, hint) for n, hint in symbols.items()}

    def argument(self, saved: Any) -> Any:
        """A call's target or argument. It goes into generated code, and it may be called."""
        return decode(saved, self._readers(self._function, self._named_tuple))

    def __call__(self, saved: Any) -> Any:
        """Metadata, which is only ever looked at."""
        return decode(saved, self._readers(self._class, self._record))

    def _readers(self, imported: Any, record: Any) -> dict[str, Callable[[Any], Any]]:
        return {
            "node": Ref,
            "opaque": _opaque,
            "import": imported,
            "record": record,
            "higher_order_op": lambda name: self._vetted(name, saving.higher_order_op),
            "op": lambda parts: self._vetted(parts[0], _op, parts[1]),
            "tensor": self._tensor,
            "symbolic": self._symbolic,
            "enum": lambda parts: self._subclass(parts[0], enum.Enum)[parts[1]],
        }

    def _vetted(self, name: str, find: Callable[[str], Any], module: str | None = None) -> Any:
        try:
            found = find(name)
        except _NOT_FOUND:
            raise Missing(name, module) from None
        if found is not ... and not is_harmless(found):
            raise Missing(name)
        return found

    def _function(self, name: str) -> Any:
        return self._vetted(name, self._find)

    def _subclass(self, name: str, base: type) -> Any:
        try:
            found = self._find(name)
        except _NOT_FOUND:
            raise Missing(name, name.partition(":")[0]) from None
        if not (isinstance(found, type) and issubclass(found, base)):
            raise Missing(name)
        return found

    def _class(self, name: str) -> Any:
        """A class of the model's is not imported. An empty one of its name takes its place."""
        with contextlib.suppress(Missing):
            return self._function(name)
        with contextlib.suppress(Missing):
            return self._subclass(name, torch.nn.Module)
        return _empty_class(name)

    def _named_tuple(self, parts: list[Any], read: Callable[[Any], Any] | None = None) -> Any:
        kind, read = self._subclass(parts[0], tuple), read or self.argument
        fields = kind._field_defaults | {name: read(value) for name, value in parts[1].items()}
        return tuple.__new__(kind, [fields[name] for name in kind._fields])

    def _record(self, parts: list[Any]) -> Any:
        """Made field by field, because a constructor could do anything."""
        kind = self._subclass(parts[0], object)
        if issubclass(kind, tuple):
            return self._named_tuple(parts, self)
        fields = {name: self(value) for name, value in parts[1].items()}
        if kind is types.SimpleNamespace:
            return kind(**fields)
        if not dataclasses.is_dataclass(kind) or {"__call__", "__del__"} & set(dir(kind)):
            raise Missing(parts[0])
        record = object.__new__(kind)  # type: ignore[arg-type]
        for field in dataclasses.fields(kind):
            if field.name in fields:
                object.__setattr__(record, field.name, fields[field.name])
        return record

    def _tensor(self, saved: Mapping[str, Any]) -> torch.Tensor:
        sizes = self([saved["shape"], saved["strides"]])
        like = {"dtype": decode({"torch": saved["dtype"]}), "device": saved["device"]}
        with self.mode, torch.enable_grad():
            tensor = torch.empty_strided(*sizes, **like).requires_grad_(bool(saved["grad"]))
            return tensor.clone() if saved["grad"] == "computed" else tensor

    def _symbolic(self, parts: list[Any]) -> Any:
        try:
            return self._evaluate(ast.parse(parts[0], mode="eval").body)
        except (KeyError, SyntaxError, AttributeError):
            return self.argument(parts[1])  # beyond arithmetic on sizes, the example's must do

    def _evaluate(self, tree: Any) -> Any:
        if isinstance(tree, ast.Constant) and isinstance(tree.value, (int, float)):
            return tree.value
        if isinstance(tree, ast.Name):
            return self._symbols[tree.id]
        if isinstance(tree, ast.UnaryOp):
            return _ARITHMETIC[type(tree.op)](self._evaluate(tree.operand))
        if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Pow):
            # Only a small power of a symbol: a tower of powers would never finish.
            power = _POWERS[tree.right.value]  # type: ignore[attr-defined]
            return math.prod([self._symbols[tree.left.id]] * power)  # type: ignore[attr-defined]
        if isinstance(tree, ast.BinOp):
            return _ARITHMETIC[type(tree.op)](*map(self._evaluate, (tree.left, tree.right)))
        return functools.reduce(_ARITHMETIC[tree.func.id], map(self._evaluate, tree.args))


def _opaque(name: str) -> NoReturn:
    raise Missing(name)


def _op(name: str) -> Any:
    return decode({"op": [MOVED.get(name, name), None]})


@functools.lru_cache(maxsize=1024)
def _empty_class(name: str) -> type:
    module, _, attribute = name.partition(":")
    return type(attribute.rpartition(".")[2], (torch.nn.Module,), {"__module__": module})


_NOT_FOUND = (AttributeError, ImportError, LookupError, ValueError)
_POWERS = {power: power for power in range(9)}
_ARITHMETIC: dict[Any, Any] = {
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}

"""Extends the graph codec to metadata, options and plugins: tensors, symbols and named objects."""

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
from typing import Any

import torch

from fxgraft.graph import decode, encode
from fxgraft.graph.frozen import Ref
from fxgraft.graph.sizes import SYMBOLIC, size_hint
from fxgraft.inductor import saving
from fxgraft.reproducers.imports import Importer, Namer, Unsavable


class Encoder:
    def __init__(self) -> None:
        self.names = Namer()
        self.symbols: dict[str, int | None] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch._ops.OpOverload) and (module := saving.defining_module(value)):
            with contextlib.suppress(Unsavable):
                return {"op": [str(value), self.names.module(module)]}
        return encode(value, self._other)

    def _other(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return {"enum": [self.names.name(type(value)), value.name]}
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
        if isinstance(value, torch._ops.HigherOrderOperator):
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
        return {"import": self.names.name(value)}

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
        return {"record": [self.names.name(type(value)), content]}

    def plugin(self, namespace: Any) -> Any:
        """An object is made again from its class and state, or else found under its name."""
        try:
            if isinstance(namespace, (types.ModuleType, type, types.SimpleNamespace)):
                return self(namespace)
            state = {name: self(value) for name, value in vars(namespace).items()}
            return {"object": [self.names.name(type(namespace)), state]}
        except (Unsavable, TypeError, RecursionError):
            return {"import": self.names.global_name(namespace)}


class Decoder:
    """Tensors come back as fake ones."""

    def __init__(self, importer: Importer, symbols: Mapping[str, int | None]) -> None:
        self.importer, self.mode = importer, saving.new_fake_mode()
        self._symbols = {n: saving.new_symbol(self.mode, n, hint) for n, hint in symbols.items()}

    def __call__(self, saved: Any) -> Any:
        readers: dict[str, Callable[[Any], Any]] = {
            "node": Ref,
            "import": self.importer,
            "higher_order_op": saving.higher_order_op,
            "op": self._op,
            "tensor": self._tensor,
            "symbolic": self._symbolic,
            "object": self._object,
            "enum": lambda parts: self.importer(parts[0])[parts[1]],
            "record": lambda parts: self.importer(parts[0])(**self._fields(parts[1])),
        }
        return decode(saved, readers)

    def _fields(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in saved.items()}

    def _object(self, parts: list[Any]) -> Any:
        instance = object.__new__(self.importer(parts[0]))
        vars(instance).update(self._fields(parts[1]))
        return instance

    def _op(self, parts: list[Any]) -> Any:
        find = operator.attrgetter(parts[0])
        try:
            return find(torch.ops)
        except AttributeError:
            self.importer(parts[1] or "torch._inductor.inductor_prims")
            return find(torch.ops)

    def _tensor(self, saved: Mapping[str, Any]) -> torch.Tensor:
        sizes = self([saved["shape"], saved["strides"]])
        like = {"dtype": getattr(torch, saved["dtype"]), "device": saved["device"]}
        with self.mode, torch.enable_grad():
            tensor = torch.empty_strided(*sizes, **like).requires_grad_(bool(saved["grad"]))
            return tensor.clone() if saved["grad"] == "computed" else tensor

    def _symbolic(self, parts: list[Any]) -> Any:
        try:
            return self._evaluate(ast.parse(parts[0], mode="eval").body)
        except (KeyError, SyntaxError, AttributeError):
            return self(parts[1])  # beyond arithmetic on sizes, the example's value must do

    def _evaluate(self, tree: Any) -> Any:
        if isinstance(tree, ast.Constant):
            return tree.value
        if isinstance(tree, ast.Name):
            return self._symbols[tree.id]
        if isinstance(tree, ast.UnaryOp):
            return _ARITHMETIC[type(tree.op)](self._evaluate(tree.operand))
        if isinstance(tree, ast.BinOp):
            return _ARITHMETIC[type(tree.op)](*map(self._evaluate, (tree.left, tree.right)))
        return functools.reduce(_ARITHMETIC[tree.func.id], map(self._evaluate, tree.args))


_ARITHMETIC: dict[Any, Any] = {
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: math.prod([base] * power),
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}

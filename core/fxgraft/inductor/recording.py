"""Records the ATen ops that a call makes above autograd, and writes them into a graph.

``make_fx(pre_dispatch=True)`` sees the same ops, but it traces a whole function or nothing, and
it drops in silence what the dispatcher never sees, such as an ``autograd.Function``'s backward.
A recording is cheap enough to make for each call, and knows when it is not the whole truth.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from fxgraft.graph.sizes import SYMBOLIC

_AUTOGRAD = functools.reduce(
    operator.or_,
    map(
        DispatchKeySet,
        (
            DispatchKey.AutogradFunctionality,
            DispatchKey.AutogradOther,
            DispatchKey.AutogradNestedTensor,
            DispatchKey.ADInplaceOrView,
        ),
    ),
)
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


class Untraceable(Exception):
    """The ops that were recorded do not amount to the call."""


class RecordedOp(NamedTuple):
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any


@dataclass
class Recording:
    calls: list[RecordedOp]
    result: Any
    faithful: bool
    """False if it switched grad mode or autocast, as every ``autograd.Function`` does."""


def signature(value: Any) -> tuple[Any, ...]:
    """Equal for values that trace alike. A node stands for its value."""
    if isinstance(value, Node):
        return (Node, signature(value.meta.get("val")))
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout == torch.strided else ()
        sizes = (
            n.node.expr if isinstance(n, torch.SymInt) else n for n in (*value.shape, *strides)
        )
        return (value.dtype, value.device, value.requires_grad, *sizes)
    if isinstance(value, SYMBOLIC):
        return (type(value), value.node.expr)
    if isinstance(value, (list, tuple)):
        return (isinstance(value, list), *map(signature, value))
    if isinstance(value, dict):
        return tuple((key, signature(item)) for key, item in value.items())
    if isinstance(value, slice):
        return (slice, signature((value.start, value.stop, value.step)))
    return (type(value), value if isinstance(value, Hashable) else id(value))


def record(run: Callable[[], Any]) -> Recording:
    """RecordedOp ``run``, which must be under a fake mode."""
    recorder = _Recorder()
    with recorder, torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD):
        result = run()
    return Recording(recorder.calls, result, recorder.faithful)


class _Recorder(TorchDispatchMode):
    """With autograd's keys excluded, composite ops reach a dispatch mode whole."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[RecordedOp] = []
        self.faithful = True
        self._state = _state()
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a question about the device or the layout
            return func(*args, **kwargs)
        self.faithful &= isinstance(func, torch._ops.OpOverload) and _state() == self._state
        with torch._C._ForceDispatchKeyGuard(*self._keys), enable_python_dispatcher():
            result = func(*args, **kwargs)
        self.calls.append(RecordedOp(func, args, kwargs, result))
        return result


def _state() -> tuple[bool, int]:
    torch.autocast_increment_nesting()
    return torch.is_grad_enabled(), torch.autocast_decrement_nesting()


class Writer:
    """Appends recordings to a graph. Each node gets its value as ``meta["val"]``."""

    def __init__(self, graph: Graph, *, runnable: bool = True) -> None:
        """In a graph that need not be ``runnable``, each symbolic number is a new input."""
        self.graph, self._runnable = graph, runnable
        self._symbols: dict[Any, Node] = {}
        self._objects: dict[int, Node] = {}
        self._inputs: list[tuple[Any, Node]] = []
        self.written: list[Node] = []

    def know(self, node: Node) -> None:
        """Use ``node`` from now on for the symbolic number that it holds, if it holds one."""
        if isinstance(value := node.meta.get("val"), SYMBOLIC):
            self._symbols.setdefault(value.node.expr, node)

    def write(self, recording: Recording, inputs: Iterable[tuple[Any, Node]]) -> Any:
        """Return the recording's result with nodes in it, or raise and leave nothing behind."""
        self._inputs = list(inputs)
        self._objects = {id(v): node for v, node in self._inputs if isinstance(v, torch.Tensor)}
        self.written = []
        known = len(self._symbols)
        try:
            for call in recording.calls:
                args, kwargs = map_aggregate((call.args, call.kwargs), self._argument)
                self._unpack(self._add(call.op, args, kwargs, call.result))
            return map_aggregate(recording.result, self._argument)
        except Untraceable:
            self.undo()
            raise
        finally:
            while len(self._symbols) > known:  # the caller may take these nodes out again
                self._symbols.popitem()

    def undo(self) -> None:
        while self.written:
            self.graph.erase_node(self.written.pop())

    def _add(self, op: Any, args: Any, kwargs: Any, value: Any) -> Node:
        node = self.graph.call_function(op, tuple(args), dict(kwargs))
        node.meta["val"] = value
        self.written.append(node)
        return node

    def _unpack(self, node: Node) -> None:
        value = node.meta["val"]
        if isinstance(value, torch.Tensor):
            self._objects[id(value)] = node
        elif isinstance(value, (list, tuple)):
            for index, item in enumerate(value):
                self._unpack(self._add(operator.getitem, (node, index), {}, item))
        else:
            self.know(node)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._objects:
                raise Untraceable("it uses a tensor that is neither an argument nor made from one")
            return self._objects[id(value)]
        if not isinstance(value, SYMBOLIC):
            return value
        expr = value.node.expr
        if isinstance(value, torch.SymFloat) and expr.is_number:
            return float(expr)
        if not self._runnable and not expr.is_number:
            node = self.graph.placeholder("symbol")
            node.meta["val"] = value
            return node
        return self._symbol(expr)

    def _symbol(self, expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._symbols:
            self._symbols[expr] = self._size(expr) or self._arithmetic(expr)
        return self._symbols[expr]

    def _size(self, expr: Any) -> Node | None:
        for value, node in self._inputs:
            for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt) and size.node.expr == expr:
                    return self._add(torch.ops.aten.sym_size.int, (node, dim), {}, size)
        return None

    def _arithmetic(self, expr: Any) -> Node:
        op = _ARITHMETIC.get(type(expr).__name__)
        if op is None or not expr.is_integer:
            raise Untraceable(f"it computes the number {expr}")
        result, *rest = map(self._symbol, expr.args)
        for operand in rest:
            values = (x.meta["val"] if isinstance(x, Node) else x for x in (result, operand))
            result = self._add(op, (result, operand), {}, op(*values))
        return result

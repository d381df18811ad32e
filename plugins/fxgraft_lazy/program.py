"""Turns entries of a tape into a Python function, and runs it: compiled, or in eager mode.

The numbers in the calls are arguments of the function. So one text serves every step, and Dynamo
makes a length or a temperature dynamic once it has changed.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fxgraft.graph import Mode
from fxgraft_lazy import retaining
from fxgraft_lazy.calls import is_method, is_property, name_of
from fxgraft_lazy.tape import Entry, Value
from fxgraft_lazy.tracing import outside_hooks

_compiled: dict[Any, Callable[..., Any]] = {}


class Program:
    def __init__(self, entries: Sequence[Entry], outputs: Sequence[Value]) -> None:
        self._outputs = outputs
        self._names: dict[Value, str] = {}
        self._parameters: dict[str, Any] = {}
        """Each with the value or the number that it stands for."""
        self._functions: list[Callable[..., Any]] = []
        last_use = {value: entry for entry in entries for value in (*entry.outputs, *entry.inputs)}
        lines = []
        for entry in entries:
            lines.append(self._statement(entry))
            dead = [v for v in (*entry.inputs, *entry.outputs) if last_use[v] is entry]
            lines += [f"del {self._names[value]}" for value in dead if value not in outputs]
        lines.append(f"return {self._text(list(outputs))}")
        self._source = "\n    ".join([f"def NAME({', '.join(self._parameters)}):", *lines]) + "\n"

    def run(
        self, given: Mapping[Value, torch.Tensor], options: Mapping[str, Any] | None = None
    ) -> dict[Value, torch.Tensor]:
        """``given`` holds inputs other than snapshots. With ``options`` it is compiled."""
        function = _function(self._source, tuple(self._functions))
        if options is not None:
            key = (function, repr(options))
            if key not in _compiled:
                # Dynamo keeps its entries and its guesses at dynamic sizes by code object.
                own = _function.__wrapped__(self._source, tuple(self._functions), repr(options))
                options = {**options, "plugins": (*options.get("plugins", ()), retaining)}
                _compiled[key] = torch.compile(own, backend="fxgraft", options=options)
            function = _compiled[key]
        arguments = [
            given.get(item, item.snapshot) if isinstance(item, Value) else item
            for item in self._parameters.values()
        ]
        with _full_dispatch(), Mode(grad=True).entered(), outside_hooks():
            return dict(zip(self._outputs, function(*arguments)))

    def _statement(self, entry: Entry) -> str:
        function, args = entry.function, list(map(self._text, entry.args))
        args += [f"{name}={self._text(item)}" for name, item in entry.kwargs.items()]
        if is_property(function):
            call = f"{args[0]}.{name_of(function)}"
        elif is_method(function) and isinstance(entry.args[0], Value):
            call = f"{args[0]}.{name_of(function)}({', '.join(args[1:])})"
        else:
            self._functions.append(function)
            call = f"f{len(self._functions) - 1}({', '.join(args)})"
        for value in entry.outputs:
            self._names[value] = f"v{len(self._names)}"
        if entry.outputs:
            call = f"{self._text(entry.result)} = {call}"
        scopes = ["torch.no_grad()"] * (not entry.mode.grad)
        scopes += [f"torch.autocast({device!r}, {dtype})" for device, dtype in entry.mode.autocast]
        return f"with {', '.join(scopes)}: {call}" if scopes else call

    def _text(self, item: Any) -> str:
        if isinstance(item, Value):
            if item not in self._names:
                self._names[item] = f"v{len(self._names)}"
                self._parameters[self._names[item]] = item
            return self._names[item]
        if isinstance(item, (list, tuple)):
            items = "".join(f"{self._text(inner)}, " for inner in item)
            return f"[{items}]" if isinstance(item, list) else f"({items})"
        if isinstance(item, slice):
            return f"slice{self._text((item.start, item.stop, item.step))}"
        if isinstance(item, (int, float)) and not isinstance(item, bool):
            name = f"n{len(self._parameters)}"
            self._parameters[name] = float(item) if isinstance(item, float) else int(item)
            return name
        return f"torch.{item!r}" if isinstance(item, torch.device) else repr(item)


@contextlib.contextmanager
def _full_dispatch() -> Iterator[None]:
    """``torch.tensor([loss])`` reads its items with these dispatch keys turned off."""
    with contextlib.ExitStack() as stack:
        for name in ("Python", "PythonTLSSnapshot", "Functionalize", "ADInplaceOrView"):
            key = getattr(torch._C.DispatchKey, name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.inference_mode(False))
        yield


@functools.lru_cache(maxsize=256)
def _function(source: str, functions: tuple[Any, ...], variant: str = "") -> Callable[..., Any]:
    identity = repr((source, list(map(name_of, functions)), variant))
    name = "record_" + hashlib.sha256(identity.encode()).hexdigest()[:12]
    source, filename = source.replace("NAME", name, 1), f"<fxgraft lazy {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"torch": torch} | {
        f"f{i}": function for i, function in enumerate(functions)
    }
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]

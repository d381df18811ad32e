"""Compiles the source of a record with fxgraft, runs it, and keeps the most recent ones."""

from __future__ import annotations

import collections
import hashlib
import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import fxgraft
from fxgraft_lazy import internals
from fxgraft_lazy.record import Entry, Value
from fxgraft_lazy.source import Habits, Source

MAX_PROGRAMS = 64
"""A record follows the user's loops, so there may be a new one at each step."""
_MAX_ENTRIES = 8192


class NotCompiled(Exception):
    pass


class _Program:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.habits = Habits()
        # Dynamo keeps its guesses at dynamic sizes by file and name, so these outlast the text.
        self._name, self._file = name, f"<fxgraft lazy {name}>"
        self._options = dict(options)
        self._text = ""

    def compiled(self, text: str) -> Callable[..., Any]:
        if text != self._text:
            self.forget()
            source = text.replace("NAME", self._name, 1)
            linecache.cache[self._file] = (len(source), None, source.splitlines(True), self._file)
            scope: dict[str, Any] = {"torch": torch, "aten": torch.ops.aten}
            scope["annotate"] = torch.fx.traceback.annotate
            exec(compile(source, self._file, "exec"), scope)
            self._text, self._function = text, scope[self._name]
            self._compiled = torch.compile(
                self._function, backend="fxgraft", fullgraph=True, options=self._options
            )
        return self._compiled

    def forget(self) -> None:
        if self._text:
            linecache.cache.pop(self._file, None)
            internals.forget_compiles(self._function)


_programs: collections.OrderedDict[str, _Program] = collections.OrderedDict()


def run(
    entries: Sequence[Entry], outputs: Sequence[Value], options: Mapping[str, Any]
) -> Sequence[torch.Tensor]:
    """Raises NotCompiled."""
    if len(entries) > _MAX_ENTRIES:
        raise NotCompiled(f"it has {len(entries)} ops")
    identity = Source(entries, outputs).text + repr(options)
    name = "record_" + hashlib.sha256(identity.encode()).hexdigest()[:16]
    program = _programs.setdefault(name, _Program(name, options))
    _programs.move_to_end(name)
    if len(_programs) > MAX_PROGRAMS:
        _programs.popitem(last=False)[1].forget()
    source = Source(entries, outputs, program.habits)
    try:
        return program.compiled(source.text)(*source.arguments.values())
    except internals.COMPILE_ERRORS as error:
        if isinstance(getattr(error, "inner_exception", None), fxgraft.FxgraftError):
            raise
        raise NotCompiled(type(error).__name__) from error

"""Turns a plugin's answer to ``codegen_wrapper`` into a function, after checking it."""

from __future__ import annotations

import builtins
import functools
import hashlib
import inspect
import linecache
import symtable
import textwrap
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fxgraft.errors import PluginError
from fxgraft.inductor.frames import hide_from_dynamo
from fxgraft.wrappers import Source, Spec


@dataclass(frozen=True)
class Generated:
    function: Callable[..., Any]
    namespace: dict[str, Any]
    """The function's globals."""
    plugin: str
    filename: str
    text: str


def load(source: Source, spec: Spec, plugin: str, provided: Mapping[str, Any]) -> Generated:
    """Compile and run ``source``, with ``provided`` among its globals.

    What would otherwise fail at the first call, in the middle of a training step, fails here.
    """
    text = textwrap.dedent(source.text).strip("\n") + "\n"
    # Named by content: a recompile adds no entry, and no entry is ever replaced by other text.
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
    filename = f"<fxgraft {plugin} {spec.kind} {digest}>"
    lines = [line + "\n" for line in text.split("\n")[:-1]]
    linecache.cache[filename] = (len(text), None, lines, filename)  # no mtime: never stale

    module, needed = _compiled(text, filename)
    namespace = {"__name__": "fxgraft.generated", **source.globals, **provided}
    exec(module, namespace)
    function = namespace.get(spec.kind)
    if not isinstance(function, types.FunctionType) or function.__globals__ is not namespace:
        raise PluginError(f"{filename} does not define the function {spec.kind}().")
    _check_signature(function, spec, filename)
    if missing := sorted(needed.difference(namespace, vars(builtins))):
        raise PluginError(
            f"{filename} uses {', '.join(missing)}, which it does not define. "
            "Add each to the globals of the Source."
        )
    return Generated(function, namespace, plugin, filename, text)


@functools.lru_cache(maxsize=64)  # a plugin gives the same text for each tensor of its type
def _compiled(text: str, filename: str) -> tuple[types.CodeType, frozenset[str]]:
    """The code, and the globals that it reads and never assigns."""
    module = compile(text, filename, "exec", dont_inherit=True)
    codes = [module]
    for code in codes:
        hide_from_dynamo(code)
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    scopes, symbols = [symtable.symtable(text, filename, "exec")], []
    for scope in scopes:
        symbols += [symbol for symbol in scope.get_symbols() if symbol.is_global()]
        scopes += scope.get_children()
    read = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    return module, frozenset(read - {s.get_name() for s in symbols if s.is_assigned()})


def _check_signature(function: Callable[..., Any], spec: Spec, filename: str) -> None:
    count = len(spec.subclass.parts) + 2 if spec.subclass and spec.kind == "rebuild" else 1
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        raise PluginError(
            f"{spec.kind}() in {filename} must take {count} positional "
            + ("arguments: each part, the size and the stride." if count > 1 else "argument.")
        ) from None

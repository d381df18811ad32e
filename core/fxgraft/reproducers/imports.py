"""Names functions, classes and modules so that another process can find them."""

from __future__ import annotations

import ast
import importlib
import operator
import os
import re
import sys
import threading
import traceback
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fxgraft.errors import brief

_SCRIPT = "__main__"
MOVED = {
    "fxgraft.answers:Answer": "fxgraft:Answer",
    "fxgraft.host.context": "fxgraft.context",
    "fxgraft.host.values": "fxgraft.values",
    "fxgraft.inductor.effects": "fxgraft.graph",
    "fxgraft.inductor.modes": "fxgraft.graph.modes",
    "fxgraft.patterns.effects": "fxgraft.patterns",
    "fxgraft.regions.contraction:ordering_edges": "fxgraft.graph:ordering_edges",
}
"""Where to find the modules and the ``module:name`` paths that earlier releases saved."""
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Unsavable(Exception):
    """A value has no form in a reproducer."""


class Namer:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        """The file of each named module, in case its name does not lead there."""

    def module(self, name: str) -> str:
        file = getattr(sys.modules.get(name), "__file__", None)
        if name.partition(".")[0] not in ("torch", "fxgraft", *sys.stdlib_module_names):
            if not file or not os.path.isfile(file):
                raise Unsavable(f"the module {name} has no file")
            self.files[name] = os.path.abspath(file)
        return name

    def name(self, value: Any) -> str:
        """``module:attribute``, or just the name of a module."""
        if isinstance(value, types.ModuleType):
            return self.module(value.__name__)
        module = getattr(value, "__module__", None) or "builtins"
        for attribute in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
            try:
                if operator.attrgetter(attribute)(sys.modules[module]) is value:
                    return f"{self.module(module)}:{attribute}"
            except (AttributeError, KeyError):
                pass
        return self.global_name(value)

    def global_name(self, value: Any) -> str:
        """The name of a global that holds ``value``, near its class or in the script."""
        for module in (getattr(value, "__module__", None) or _SCRIPT, _SCRIPT):
            for name, held in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
                if held is value:
                    return f"{self.module(module)}:{name}"
        label = getattr(value, "__qualname__", f"a {type(value).__name__}")
        raise Unsavable(f"{label} cannot be imported by name")

    def as_json(self) -> dict[str, Any]:
        standard = (sys.prefix, sys.base_prefix)
        folders = [os.path.abspath(folder) for folder in sys.path]
        return {
            "path": [f for f in folders if not f.startswith(standard) and os.path.isdir(f)],
            "files": self.files,
            "script_line": _script_line(),
        }


def _script_line() -> int:
    """The line of the script's top level that is running."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    script = vars(sys.modules[_SCRIPT])
    lines = [line for f, line in traceback.walk_stack(frame) if f.f_globals is script]
    return lines[-1] if lines else sys.maxsize


class Importer:
    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._files, self._line = saved["files"], saved["script_line"]
        self._script: _Script | None = None
        for path in (*saved["path"], *self._files.values()):
            # On sys.path, such a name would make every later import raise.
            if re.search("[\0\ud800-\udc7f\udd00-\udfff]", path):
                raise ValueError(f"no file can have the path {brief(path)}")
        sys.path += [folder for folder in saved["path"] if folder not in sys.path]

    def __call__(self, name: str) -> Any:
        module_name, _, attribute = MOVED.get(name, name).partition(":")
        module_name = MOVED.get(module_name, module_name)
        if module_name == _SCRIPT:
            self._script = self._script or _Script(Path(self._files[_SCRIPT]), self._line)
            module = self._script.through(attribute.partition(".")[0])
        else:
            module = self._module(module_name)
        return operator.attrgetter(attribute)(module) if attribute else module

    def _module(self, name: str) -> types.ModuleType:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if name not in self._files or not name.startswith(str(error.name)):
                raise
        return _Script(Path(self._files[name]), sys.maxsize, name).through("")


class _Script:
    """Runs a script as far as its definitions, and so stops short of its training loop."""

    def __init__(self, path: Path, line: int, name: str = "__fxgraft_replay__") -> None:
        statements = ast.parse(path.read_bytes(), str(path)).body
        # If the script has been edited since, a definition may have moved below that line.
        self._pending = [
            s for s in statements if (s.end_lineno or 0) < line or isinstance(s, _DEFINITIONS)
        ]
        self._flags = compile(path.read_bytes(), path, "exec", dont_inherit=True).co_flags
        self._module = sys.modules[name] = types.ModuleType(name)
        self._module.__file__ = str(path)

    def through(self, name: str) -> types.ModuleType:
        """Run up to the last definition or the binding of ``name``, and the constants after it."""
        pending = self._pending
        needed = [
            i for i, s in enumerate(pending) if isinstance(s, _DEFINITIONS) or _binds(s, name)
        ]
        count = needed[-1] + 1 if needed else 0
        now = pending[:count] + [s for s in pending[count:] if _is_inert(s)]
        self._pending = [s for s in pending if s not in now]
        future = self._flags & importlib.import_module("__future__").annotations.compiler_flag
        code = compile(ast.Module(now, []), str(self._module.__file__), "exec", future, True)
        arguments, sys.argv = sys.argv, [str(self._module.__file__)]
        try:
            exec(code, vars(self._module))
        finally:
            sys.argv = arguments
        return self._module


def _binds(statement: ast.stmt, name: str) -> bool:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return any(node.id == name and isinstance(node.ctx, ast.Store) for node in names)


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return True
    is_assignment = isinstance(statement, (ast.Assign, ast.AnnAssign))
    return is_assignment and not any(
        isinstance(node, ast.Call)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id != "torch")
        for node in ast.walk(statement)
    )

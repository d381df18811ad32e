"""Hashes everything about a plugin that can change what it does, for the cache key."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import os
import re
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fxgraft.host.discovery import Plugin
from fxgraft.inductor.torch_passes import is_torch_pass

_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+(?:[ \t]*,[ \t]*\w+)*)", re.MULTILINE)
_PLAIN = (str, bytes, int, float, complex, type(None), enum.Enum, Path, torch.dtype, torch.device)
_OPS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, types.BuiltinFunctionType)
_first_seen: weakref.WeakKeyDictionary[types.ModuleType, tuple[Any, str]] = (
    weakref.WeakKeyDictionary()
)


class Unhashable(Exception):
    """Something that a plugin's behaviour depends on has no stable description."""


def plugin_fingerprint(plugin: Plugin) -> str:
    if is_torch_pass(plugin.namespace):
        if not (uuid := getattr(plugin.namespace, "uuid", lambda: None)()):
            raise Unhashable("it has no uuid()")
        return hashlib.sha256(repr((plugin.name, uuid)).encode()).hexdigest()
    describe = _Describer()
    parts = [plugin.name, plugin.origin, describe(plugin.namespace), describe(plugin.options)]
    if plugin.distribution is not None and not plugin.builtin:
        # A distribution may keep its helpers in other top-level packages.
        files = [Path(str(file.locate())) for file in plugin.distribution.files or ()]
        parts.append(_digest(_read(f for f in files if f.suffix == ".py" and f.is_file())))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def package_fingerprint(module: types.ModuleType) -> str:
    """A hash of every file in the module's package, and of the loose helpers that it imports."""
    root = _root(module)
    try:
        now = _digest(_with_helpers(root))
    except OSError as error:
        raise Unhashable(f"its source cannot be read: {error}") from error
    # After an edit this process still runs the old code. Both hashes go in the key, so that it
    # cannot store old results under the key that a fresh process will look up.
    spec, first = _first_seen.get(module, (None, now))
    if spec is not module.__spec__ or module not in _first_seen:
        first = now
        _first_seen[module] = (module.__spec__, now)
    return first + now


def _root(module: types.ModuleType) -> Path:
    file = getattr(module, "__file__", None)
    if not file or not Path(file).is_file():
        raise Unhashable(f"module {module.__name__!r} has no source file")
    root = Path(file)
    if root.stem == "__init__" or (module.__package__ and _is_loaded_package(module.__package__)):
        root = root.parent
        while (root.parent / "__init__.py").is_file():
            root = root.parent
    return root


def _is_loaded_package(name: str) -> bool:
    return hasattr(sys.modules.get(name), "__path__")


def _with_helpers(root: Path) -> Iterator[tuple[str, bytes]]:
    # Neighbours in site-packages are other distributions, not helpers.
    loose = not {"site-packages", "dist-packages"} & set(root.parts)
    roots, seen = [root], {root.stem}
    for current in roots:
        for file in _read(_files(str(current)) if current.is_dir() else [current]):
            yield file
            name, content = file
            for module in _imported(content) if loose and name.endswith(".py") else ():
                if module not in seen:
                    seen.add(module)
                    found = (root.parent / module, root.parent / f"{module}.py")
                    roots += filter(_importable, found)


def _importable(path: Path) -> bool:
    return path.is_file() if path.suffix else any(path.glob("*.py"))


@functools.lru_cache(maxsize=512)
def _imported(source: bytes) -> list[str]:
    lists = _IMPORT.findall(source)
    return sorted({name.strip().decode() for names in lists for name in names.split(b",")})


def _files(folder: str) -> Iterator[str]:
    # Every compile comes through here, and pathlib would take most of the time.
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name != "__pycache__" and not entry.name.startswith("."):
            if entry.is_dir():
                yield from _files(entry.path)
            elif entry.is_file():
                yield entry.path


def _read(paths: Iterable[str | Path]) -> Iterator[tuple[str, bytes]]:
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            yield os.path.basename(path), file.read()


def _digest(files: Iterable[tuple[str, bytes]]) -> str:
    digest = hashlib.sha256()
    for name, content in files:
        digest.update(os.fsencode(name) + hashlib.sha256(content).digest())
    return digest.hexdigest()


class _Describer:
    """Describes code by its source files and objects by their state. It never pickles."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, _OPS):
            return str(value).partition(" at 0x")[0]
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = (len(self._seen), value)
        if isinstance(value, (list, tuple)):
            return [self(item) for item in value]
        if isinstance(value, (set, frozenset)):
            return sorted(repr(self(item)) for item in value)
        if isinstance(value, Mapping):
            return [(self(key), self(item)) for key, item in value.items()]
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, (type, types.FunctionType)):
            return self._code(value)
        if isinstance(value, (types.MethodType, staticmethod, classmethod)):
            return self((value.__func__, getattr(value, "__self__", None)))
        if isinstance(value, functools.partial):
            return self((value.func, value.args, value.keywords))
        if dataclasses.is_dataclass(value):
            state = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return self((type(value), state))
        if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):
            return self((type(value), vars(value)))
        raise Unhashable(f"it holds a {type(value).__name__}, which cannot be hashed")

    def _module(self, module: types.ModuleType) -> str:
        package = module.__name__.partition(".")[0]
        if package in ("torch", "fxgraft") or package in sys.stdlib_module_names:
            return module.__name__  # torch and fxgraft are in the key already
        return package_fingerprint(module)

    def _code(self, code: Any) -> Any:
        module = sys.modules.get(code.__module__)
        if module is None:
            raise Unhashable(f"{code.__qualname__} has no source file")
        parts = [code.__qualname__, self(module)]
        if isinstance(code, types.FunctionType):
            cells = [cell.cell_contents for cell in code.__closure__ or ()]
            defaults = (code.__defaults__, code.__kwdefaults__)
            parts += [code.__code__.co_firstlineno, self((cells, defaults))]
        elif "<locals>" in code.__qualname__ and not dataclasses.is_dataclass(code):
            # A class made by a function differs from call to call.
            members = {k: v for k, v in vars(code).items() if not k.startswith("__")}
            parts.append(self((members, code.__bases__)))
        return parts

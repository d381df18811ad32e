"""Reads and writes the files that must open in every later release: JSON, named and versioned."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxgraft.errors import FxgraftError


class FormatError(FxgraftError):
    """A file is missing, cut short, corrupt, of another kind, or from a newer release."""


@dataclass(frozen=True)
class Format:
    kind: str
    version: int
    shape: Mapping[str, Any]
    """What a reader relies on, as ``conform`` takes it. Other fields are ignored."""

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": f"fxgraft-{self.kind}", "version": self.version, **content}

    def load(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:
            raise FormatError(f"no file can have the path {os.fspath(path)!r}") from None
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is cut short or is not JSON: {error}") from None
        name = document.get("format") if isinstance(document, dict) else None
        if name != f"fxgraft-{self.kind}":
            other = f", but of the format {name!r}" if isinstance(name, str) else ""
            raise FormatError(f"{path} is not an fxgraft {self.kind}{other}")
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise FormatError(f"{path} is corrupt: its version is {version!r}")
        if version > self.version:
            raise FormatError(
                f"{path} is a {self.kind} of version {version}, and this release reads up to "
                f"version {self.version}. Upgrade fxgraft."
            )
        try:
            conform(document, self.shape, "the file")
        except ValueError as error:
            raise FormatError(f"{path} is corrupt: {error}") from None
        return document


def conform(value: Any, shape: Any, where: str) -> None:
    """Raise ValueError unless ``value`` has the shape.

    A shape is a type, ``[shape]`` for a list, ``(shape, ...)`` for a row, a dict of fields, or
    ``{str: shape}`` for a table. A field whose name ends in "?" may be missing or null.
    """
    kind: Any = shape if isinstance(shape, type) else dict if isinstance(shape, dict) else list
    accepted: Any = (int, float) if kind is float else kind
    if not isinstance(value, accepted):
        raise ValueError(f"{where} is not of the type {kind.__name__}")
    if kind is float and not abs(value) < 1e300:
        raise ValueError(f"{where} is not a finite number")
    if isinstance(shape, tuple) and len(value) < len(shape):
        raise ValueError(f"{where} has fewer than {len(shape)} items")
    if isinstance(shape, (list, tuple)):
        shapes = shape if isinstance(shape, tuple) else shape * len(value)
        for index, (item, expected) in enumerate(zip(value, shapes)):
            conform(item, expected, f"{where}[{index}]")
    elif isinstance(shape, dict):
        fields = dict.fromkeys(value, shape[str]) if str in shape else shape
        for field, expected in fields.items():
            name = field if str in shape else field.removesuffix("?")
            if name not in value and name == field:
                raise ValueError(f"{where} has no {name!r}")
            if value.get(name) is not None or name == field:
                inner = name if where == "the file" else f"{where}.{name}"
                conform(value[name], expected, inner)


def dumps(document: Any) -> str:
    """Strict JSON, which has no NaN and no infinity: they become text."""
    return json.dumps(_finite(document), allow_nan=False, separators=(",", ":")) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, and never half of one."""
    data = text.encode(errors="backslashreplace")
    if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
        path.write_bytes(data)
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}.{id(data)}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""Reads and writes the files that must open in every later release: JSON, named and versioned."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxgraft.errors import FxgraftError, brief

MAX_BYTES = 256 << 20
MAX_VALUES = 16_000_000
"""A parsed value takes far more memory than the two bytes that may spell it."""
MAX_DEPTH = 100
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_CHANGE = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]


class FormatError(FxgraftError):
    """A file is missing, too large, cut short, corrupt, of another kind or of a newer release."""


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
            with open(path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror}") from None
        except ValueError:
            raise FormatError(f"no file can have the path {os.fspath(path)!r}") from None
        try:
            check_limits(content, str(path))
            document = json.loads(content)
        except ValueError as error:
            raise FormatError(f"{path} is cut short or is not JSON: {error}") from None
        name = document.get("format") if isinstance(document, dict) else None
        if name != f"fxgraft-{self.kind}":
            other = f", but of the format {brief(name)}" if isinstance(name, str) else ""
            raise FormatError(f"{path} is not an fxgraft {self.kind}{other}")
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise FormatError(f"{path} is corrupt: its version is {brief(version)}")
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


def check_limits(content: bytes, name: str) -> None:
    """Raise FormatError for JSON that is too large or too deep to parse, without parsing it."""
    if len(content) > MAX_BYTES:
        raise FormatError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    content = content.decode(json.detect_encoding(content), "replace").encode()
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Most strings hold no bracket or comma, and go at once as a pair of quotes.
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    if marks.count(b'"') <= MAX_VALUES:
        marks = re.sub(rb'"[^"]*"?', b"", marks)
    if len(marks) - marks.count(b"]") - marks.count(b"}") > MAX_VALUES:
        raise FormatError(f"{name} holds more than the limit of {MAX_VALUES:,} values")
    depths = itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, marks))
    if max(depths, default=0) > MAX_DEPTH:
        raise FormatError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels")


def pruned(value: Any, depth: int = MAX_DEPTH // 2) -> Any:
    """A JSON value, less what is nested so deeply that a file with it would not open."""
    if not isinstance(value, (Mapping, list, tuple)):
        return value
    if not depth:
        return "..."
    if isinstance(value, Mapping):
        return {key: pruned(item, depth - 1) for key, item in value.items()}
    return [pruned(item, depth - 1) for item in value]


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
                inner = name if where == "the file" else f"{where}.{brief(name)[1:-1]}"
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

"""Converts an option's value, as a program passes it or as a person types it, to its type."""

from __future__ import annotations

import enum
import math
import numbers
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NewType, Union, get_args, get_origin

from fxgraft.errors import suggest

Bytes = NewType("Bytes", int)
"""The type of an option that is a size: an integer, or text such as ``"64MiB"``."""

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power, _prefix: 1024**_power}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def convert(value: Any, kind: Any) -> Any:
    """Return ``value`` as a ``kind``, or raise ValueError with what was expected."""
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return _union(value, args)
    if origin is Literal:
        return _choice(value, {str(arg): arg for arg in args})
    if (origin or kind) in (tuple, list, set, frozenset, Sequence):
        container = tuple if (origin or kind) is Sequence else origin or kind
        return container(convert(item, args[0] if args else Any) for item in _items(value))
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return value if isinstance(value, kind) else _choice(value, kind.__members__)
    if kind in _SCALARS:
        return _SCALARS[kind](value)
    expected = origin or kind
    if kind is not Any and isinstance(expected, type) and not isinstance(value, expected):
        raise ValueError(f"expected a {expected.__name__}.")
    return value


def _union(value: Any, kinds: tuple[Any, ...]) -> Any:
    says_none = value is None or (isinstance(value, str) and value.strip().lower() == "none")
    if says_none and type(None) in kinds:
        return None
    # Text is first read as a size, since any text would do as a str.
    if type(value) in kinds and not (isinstance(value, str) and kinds[0] is Bytes):
        return convert(value, type(value))
    problems = []
    for kind in kinds:
        if kind is not type(None):
            try:
                return convert(value, kind)
            except ValueError as problem:
                problems.append(str(problem))
    raise ValueError(" Or: ".join(problems))


def _choice(value: Any, choices: Mapping[str, Any]) -> Any:
    for name, choice in choices.items():
        if str(value).strip().lower() == name.lower():
            return choice
    raise ValueError(f"not a valid choice. {suggest(value, choices)}")


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _boolean(value: Any) -> bool:
    try:
        return _BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("expected true or false.") from None


def _float(value: Any) -> float:
    if isinstance(value, (str, numbers.Real)) and not isinstance(value, bool):
        try:
            if not math.isnan(number := float(value)):
                return number
        except ValueError:
            pass
    raise ValueError("expected a number.")


def _integer(value: Any) -> int:
    try:
        if not isinstance(value, bool) and (isinstance(value, str) or int(value) == value):
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("expected a whole number.")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a string.")
    return value


def _size(value: Any) -> int:
    parts = re.fullmatch(r"\s*(\d[\d_]*\.?\d*(?:e\+?\d+)?|\.\d+)\s*([a-z]*)\s*", str(value).lower())
    if parts is None:
        raise ValueError("expected a size, such as 1048576 or '1MiB'.")
    if parts[2] not in _UNITS:
        units = {unit.lower(): unit for unit in ("B", "KiB", "MiB", "GiB", "kB", "MB", "GB")}
        raise ValueError(f"unknown unit {parts[2]!r}. {suggest(parts[2], units)}")
    return _integer(_float(parts[1]) * _UNITS[parts[2]] // 1)


_SCALARS = {bool: _boolean, int: _integer, float: _float, str: _text, Bytes: _size}

"""Converts an option's value, as a program passes it or as a person types it, to its type."""

from __future__ import annotations

import enum
import math
import numbers
import re
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NewType, Union, get_args, get_origin

from fxgraft.errors import suggest

Bytes = NewType("Bytes", int)
"""The type of an option that is a size: an integer, or text such as ``"64MiB"``."""

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS[f"{_prefix}b"] = 1000**_power
    _UNITS |= dict.fromkeys((_prefix, f"{_prefix}i", f"{_prefix}ib"), 1024**_power)
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_LISTS = (tuple, list, set, frozenset, Sequence)


@dataclass(frozen=True)
class Repeated:
    """The values of an option that is typed again. A list takes all, and any other the last."""

    values: tuple[Any, ...]


class InBytes(int):
    """A size that is known to count bytes, and so needs no unit however small it is."""


def last(value: Any) -> Any:
    return value.values[-1] if isinstance(value, Repeated) else value


def says_none(value: Any) -> bool:
    value = last(value)
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def means_default(value: Any, kind: Any) -> bool:
    """None stands for the default, unless the option has a use for None or for the word."""
    if not says_none(value) or kind is Any or type(None) in get_args(kind):
        return False
    return last(value) is None or (kind is not str and "none" not in _words(kind))


def _words(kind: Any) -> list[str]:
    """The names of the choices in a type."""
    if get_origin(kind) is Literal:
        return [str(choice).lower() for choice in get_args(kind)]
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return [name.lower() for name in kind.__members__]
    return [word for part in get_args(kind) for word in _words(part)]


def require_unit(value: Any, below: int) -> None:
    """Raise ValueError for a bare number so small that its writer had a larger unit in mind."""
    try:
        number = _float(value := last(value))
    except ValueError:
        return
    if 0 < number < below and not isinstance(value, InBytes):
        units = ("GiB", "MiB") if number < 1024 else ("MiB",)
        likely = " or ".join(f"'{number:g}{unit}'" for unit in units)
        raise ValueError(f"a bare number counts bytes. Give it a unit, as in {likely}.")


def convert(value: Any, kind: Any) -> Any:
    """Return ``value`` as a ``kind``, or raise ValueError with what was expected."""
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return _union(value, args)
    if (origin or kind) in _LISTS:
        container = tuple if (origin or kind) is Sequence else origin or kind
        return container(convert(item, args[0] if args else Any) for item in _items(value))
    value = last(value)
    if origin is Literal:
        return _choice(value, {str(arg): arg for arg in args})
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return value if isinstance(value, kind) else _choice(value, kind.__members__)
    if kind in _SCALARS:
        return _SCALARS[kind](value)
    expected = origin or kind
    if kind is not Any and isinstance(expected, type) and not isinstance(value, expected):
        raise ValueError(f"expected a {expected.__name__}.")
    return value


def _union(value: Any, kinds: tuple[Any, ...]) -> Any:
    if says_none(value) and type(None) in kinds:
        return None
    if not any((get_origin(kind) or kind) in _LISTS for kind in kinds):
        value = last(value)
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
    if isinstance(value, Repeated):
        items = [item for part in value.values if not says_none(part) for item in _items(part)]
        return [item for index, item in enumerate(items) if item not in items[:index]]
    if isinstance(value, str):
        listed = re.fullmatch(r"\s*\[([^\[\]]*)\]\s*", value)  # typed as in Python
        parts = (listed[1] if listed else value).split(",")
        return [item for part in parts if (item := part.strip().strip("'\""))]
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
        except (ValueError, OverflowError):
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

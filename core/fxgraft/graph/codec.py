"""An op and its constant arguments as JSON values, for a cached graph or a file to hold.

What JSON lacks becomes an object with one key, its tag: ``{"torch": "float32"}``. Reproducers are
stored in this form, so a tag keeps its meaning for good.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxgraft.inductor.internals.ops import OpOverload, OpOverloadPacket

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_TORCH_VALUES = (torch.dtype, torch.layout, torch.memory_format)
_OPS = (OpOverload, OpOverloadPacket)


def encode(value: Any, default: Callable[[Any], Any] | None = None) -> Any:
    """``default(item)`` gives the JSON for an item of another type, such as ``{"input": 0}``.

    Raises TypeError if there is no ``default``, or if it returns None.
    """

    def each(items: Any) -> list[Any]:
        return [encode(item, default) for item in items]

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, list):
        return each(value)
    if kind in _CONTAINERS.values() or kind is torch.Size:
        return {"tuple" if kind is torch.Size else kind.__name__: each(value)}
    if isinstance(value, Mapping):
        return {"dict": [each(pair) for pair in value.items()]}
    if isinstance(value, complex):
        return {"complex": each([value.real, value.imag])}
    if isinstance(value, slice):
        return {"slice": each([value.start, value.stop, value.step])}
    if isinstance(value, _TORCH_VALUES):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, _OPS):
        return {"op": [str(value), None]}  # a reproducer names the op's module in place of None
    if default is None or (saved := default(value)) is None:
        raise TypeError(f"a value of the type {kind.__name__} has no JSON form")
    return saved


def decode(saved: Any, readers: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    """The inverse of ``encode``. ``readers`` maps further tags to functions of their content."""
    if isinstance(saved, list):
        return [decode(item, readers) for item in saved]
    if not isinstance(saved, dict):
        return saved
    [(tag, content)] = saved.items()
    if readers and tag in readers:
        return readers[tag](content)
    return _READERS[tag](decode(content, readers))


def _checked(value: Any, kinds: tuple[type, ...], name: str) -> Any:
    """A tag leads only to what ``encode`` writes under it, and not to ``torch.load``, say."""
    if not isinstance(value, kinds):
        raise ValueError(f"{name!r} names no {' or '.join(kind.__name__ for kind in kinds)}")
    return value


_READERS: dict[str, Callable[[Any], Any]] = {
    **_CONTAINERS,
    "float": float,
    "dict": dict,
    "complex": lambda parts: complex(*parts),
    "slice": lambda parts: slice(*parts),
    "torch": lambda name: _checked(vars(torch).get(name), _TORCH_VALUES, name),
    "device": torch.device,
    "op": lambda parts: _checked(operator.attrgetter(parts[0])(torch.ops), _OPS, parts[0]),
}

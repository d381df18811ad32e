"""Collects a wrapper's lines and globals. No name from a user's class is ever written as code."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fxgraft.wrappers import Source

_SLICE_FROM = 4  # a shorter run is quicker to index than to slice


class Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._globals: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._numbers = itertools.count()

    def define(self, signature: str) -> None:
        self._lines += [*([""] if self._lines else []), f"def {signature}:"]

    def line(self, text: str) -> None:
        self._lines.append(f"    {text}")

    def fresh(self, hint: str) -> str:
        return f"{hint}{next(self._numbers)}"

    def assign(self, hint: str, expression: str) -> str:
        name = self.fresh(hint)
        self.line(f"{name} = {expression}")
        return name

    def constant(self, value: Any, hint: str = "") -> str:
        """The name of a global that holds ``value``. Locals have no underscore, so none clashes."""
        if id(value) not in self._names:
            word = re.sub(r"[^A-Za-z0-9_]", "_", hint or value.__name__).lstrip("_0123456789")
            self._names[id(value)] = name = f"{word}_{len(self._names)}"
            self._globals[name] = value
        return self._names[id(value)]

    def source(self) -> Source:
        return Source("\n".join(self._lines), self._globals)


def literal(name: str) -> str:
    return ascii("".join(name))  # the join makes a plain str, whose repr is a literal


def attribute(owner: str, name: str) -> str:
    # Python normalises identifiers, so a name outside ASCII could turn into another one.
    if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
        return ".".join([owner, name])
    return f"getattr({owner}, {literal(name)})"


def as_tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def with_slices(sequence: str, items: Sequence[str | int]) -> Iterator[str]:
    """Items of a list display. An int is an index into ``sequence``, and runs become slices."""
    # Indices that follow each other share their distance from their place in the list.
    runs = itertools.groupby(
        enumerate(items), lambda pair: pair[1] - pair[0] if isinstance(pair[1], int) else None
    )
    for distance, pairs in runs:
        run = [item for _, item in pairs]
        if distance is None:
            yield from map(str, run)
        elif len(run) < _SLICE_FROM:
            yield from (f"{sequence}[{index}]" for index in run)
        else:
            yield f"*{sequence}[{run[0]}:{int(run[-1]) + 1}]"

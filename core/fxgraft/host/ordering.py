"""The one ordering mechanism, for plugins and for passes: a stable topological sort."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from fxgraft.errors import PluginError
from fxgraft.graph import stable_order


@dataclass(kw_only=True, eq=False)
class Ordered:
    """Something with a place in an order."""

    name: str
    origin: str
    """The distribution that it came from, for error messages."""
    builtin: bool = False
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    group: str = ""
    """A second name that constraints may use: for a pass, its plugin's."""


T = TypeVar("T", bound=Ordered)


def check_unique(items: Iterable[T], kind: str) -> dict[str, T]:
    by_name: dict[str, T] = {}
    for item in items:
        if by_name.setdefault(item.name, item) is not item:
            first, second = sorted((by_name[item.name].origin, item.origin))
            raise PluginError(
                f"the {kind} name {item.name!r} is used twice: by {first} and by {second}. "
                "Rename one, or uninstall or disable its plugin."
            )
    return by_name


def in_order(items: Iterable[T], kind: str) -> list[T]:
    """Sort by ``before`` and ``after``; ties go to third parties, then by name."""
    by_name = check_unique(items, kind)
    groups = defaultdict(list)
    for item in by_name.values():
        groups[item.group].append(item.name)

    def named(names: tuple[str, ...], by: T) -> list[str]:
        found = [[name] if name in by_name else groups.get(name, []) for name in names]
        return [name for group in found for name in group if name != by.name]

    needs = {name: named(item.after, item) for name, item in by_name.items()}
    for name, item in by_name.items():
        for later in named(item.before, item):
            needs[later].append(name)
    preferred = sorted(by_name, key=lambda name: (by_name[name].builtin, name))
    try:
        return [by_name[name] for name in stable_order(preferred, needs.__getitem__)]
    except graphlib.CycleError as error:
        cycle = " before ".join(f"{name!r} ({by_name[name].origin})" for name in error.args[1])
        raise PluginError(
            f"the {kind} order has a cycle: {cycle}. Drop a constraint, or disable a plugin."
        ) from None

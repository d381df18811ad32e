"""Finds a plugin's PatternSets: those that it states, or else those that its hook can reach.

The host must know the rules ahead of time: the pre_grad stage costs a retrace, which is spared
if every rule is for post_grad, and a rule that never matched must still be reported.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from fxgraft.context import Context
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import Host
from fxgraft.host.registration import Implementation
from fxgraft.patterns.rules import PatternSet

_DEPTH = 4


def sets_of(host: Host, plugin: Plugin) -> dict[PatternSet, None]:
    """A plugin that states its sets and has no ``match_pattern`` is given one that tries them."""
    if "pattern_sets" not in plugin.hooks:
        hooks = plugin.hooks.get("match_pattern", ())
        return dict.fromkeys(rules for hook in hooks for rules in _reachable_sets(hook.function))
    stated = [rules for some in host.answers_of(plugin, "pattern_sets") for rules in some]

    def match_pattern(node: Node, ctx: Context) -> Any:
        return next(filter(None, (rules.match(node, ctx) for rules in stated)), None)

    if stated:
        plugin.hooks.setdefault("match_pattern", [Implementation(match_pattern, ("node", "ctx"))])
    return dict.fromkeys(stated)


def _reachable_sets(hook: Callable[..., Any]) -> list[PatternSet]:
    """Follows the names in the hook's code through globals, closures and attributes."""
    names: dict[str, None] = {}
    found: dict[int, Any] = {id(hook): hook}
    level: list[Any] = [hook, inspect.unwrap(hook)]
    for _ in range(_DEPTH):
        inner = [value for outer in level for value in _inside(outer, names)]
        level = [found.setdefault(id(v), v) for v in inner if id(v) not in found]
    return [value for value in found.values() if isinstance(value, PatternSet)]


def _inside(value: Any, names: dict[str, None]) -> Iterator[Any]:
    if isinstance(value, PatternSet):
        return
    if isinstance(value, types.MethodType):
        yield from _inside(value.__func__, names)
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.FunctionType):
        if str(value.__module__).partition(".")[0] != "torch":
            own = dict.fromkeys(_names(value.__code__))
            names.update(own)
            yield from (value.__globals__[name] for name in own if name in value.__globals__)
            yield from value.__defaults__ or ()
            yield from (cell.cell_contents for cell in value.__closure__ or () if _is_set(cell))
    elif isinstance(value, (list, tuple, dict)):
        yield from value.values() if isinstance(value, dict) else value
    else:
        for members in (getattr(value, "__dict__", {}), vars(type(value))):
            yield from [members[name] for name in names if name in members]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()

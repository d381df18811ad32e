"""Finds the plugins of one compile, by entry point and in the options, without importing them."""

from __future__ import annotations

import collections
import pkgutil
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import importlib_metadata

from fxgraft.answers import Pass
from fxgraft.errors import OptionError, suggest
from fxgraft.host.options import Settings
from fxgraft.host.ordering import Ordered, check_unique
from fxgraft.host.registration import Implementation
from fxgraft.inductor.torch_passes import is_torch_pass

GROUP = "fxgraft"
OPTIONAL_GROUP = "fxgraft.optional"
WITH_HOOK = "fxgraft.with."
"""An optional plugin that is also in this group for a hook is on if a plugin answers that hook."""
ADVISED_GROUP = "fxgraft.advised"
"""The optional plugins that ``explain`` tries, and prescribes where they apply."""


@dataclass(kw_only=True, eq=False)
class Plugin(Ordered):
    load: Callable[[], Any]
    distribution: importlib_metadata.Distribution | None = None
    """None for a plugin that was passed in the options."""
    optional: bool = False
    """Whether it is off until it is asked for."""
    enabled: bool = True
    namespace: Any = None
    """The module or object that holds the hooks, once loaded."""
    options: Any = None
    hooks: dict[str, list[Implementation]] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)

    @property
    def module(self) -> str | None:
        """The name by which another process would import its code."""
        is_module = isinstance(self.namespace, types.ModuleType)
        name = getattr(self.namespace, "__name__" if is_module else "__module__", None)
        return None if name == "__main__" else name


def entry_points() -> list[importlib_metadata.EntryPoint]:
    points = importlib_metadata.entry_points()
    return [*points.select(group=GROUP), *points.select(group=OPTIONAL_GROUP)]


def discover(settings: Settings) -> list[Plugin]:
    """Every known plugin by name, with ``enabled`` set from the options."""
    options, installed = settings.host, list(map(_installed, entry_points()))
    extras = list(_extras(options.plugins))
    plugins = [*installed, *extras]
    known = {plugin.name for plugin in plugins}
    for option in ("disable", "enable", "only"):
        for name in set(getattr(options, option) or ()) - known:
            raise OptionError(f"unknown plugin {name!r} in {option!r}. {suggest(name, known)}")
    for plugin in installed:
        is_chosen = not plugin.optional if options.only is None else plugin.name in options.only
        # A plugin that is passed by hand takes the options that go by its name.
        is_set = settings.sets(plugin.name) and all(plugin.name != p.name for p in extras)
        plugin.enabled = is_chosen or (is_set and plugin.optional) or plugin.name in options.enable
        if is_set and not (plugin.enabled or plugin.name in options.disable):
            warnings.warn(
                f"fxgraft ignores the options of {plugin.name!r}, since 'only' leaves it out. "
                "Name it in 'only' to use them, or in 'disable' to silence this.",
                stacklevel=1,
            )
    for plugin in plugins:
        plugin.enabled &= plugin.name not in options.disable
    check_unique((plugin for plugin in plugins if plugin.enabled), "plugin")
    return sorted(plugins, key=lambda plugin: plugin.name)


def companions(hooks: Iterable[str]) -> set[str]:
    """The names of the optional plugins that go with these hooks."""
    points = importlib_metadata.entry_points()
    return {point.name for hook in hooks for point in points.select(group=WITH_HOOK + hook)}


def advised() -> list[str]:
    return sorted(importlib_metadata.entry_points(group=ADVISED_GROUP).names)


def _installed(point: importlib_metadata.EntryPoint) -> Plugin:
    distribution: Any = point.dist
    metadata = distribution.metadata
    return Plugin(
        name=point.name,
        origin=f"{metadata['Name']} {metadata['Version']}",
        builtin=metadata["Name"] == "fxgraft",
        optional=point.group == OPTIONAL_GROUP,
        load=point.load,
        distribution=distribution,
    )


def _extras(items: Iterable[Any]) -> Iterator[Plugin]:
    """Inductor's passes have no names to tell them apart, so those of one class are numbered."""
    counts = collections.Counter[str]()
    for item in items:
        plugin = plugin_of(item)
        if is_torch_pass(item) and not hasattr(item, "fxgraft_name"):
            name = getattr(item, "pass_name", None) or plugin.name
            counts[name] += 1
            plugin.name = name if counts[name] == 1 else f"{name}_{counts[name]}"
        yield plugin


def plugin_of(item: Any) -> Plugin:
    """An item of the ``plugins`` option."""
    origin = "the 'plugins' option"
    if isinstance(item, str):
        return Plugin(name=item, origin=origin, load=lambda: pkgutil.resolve_name(item))
    name = getattr(item, "fxgraft_name", None) or getattr(item, "__name__", type(item).__name__)
    return Plugin(name=str(name), origin=origin, load=lambda: item)

"""Saves where a plugin is, and makes it again from what ``--plugin`` names."""

from __future__ import annotations

import contextlib
import pkgutil
import re
import types
from collections.abc import Mapping
from typing import Any

from fxgraft.errors import PluginError
from fxgraft.host.discovery import Plugin, plugin_of
from fxgraft.host.host import Host
from fxgraft.host.registration import implemented_hooks
from fxgraft.reproducers.imports import SCRIPT, Unsavable, global_name_of, name_of
from fxgraft.reproducers.values import Decoder

ANYWHERE = "MODULE:NAME"


def describe(plugin: Plugin, host: Host) -> dict[str, Any]:
    """An object's attributes are left out: they may be weights or credentials."""
    installed = plugin.distribution is not None
    saved: dict[str, Any] = {"name": plugin.name, "origin": plugin.origin, "installed": installed}
    if not installed:
        is_named = any(isinstance(p, str) and p == plugin.name for p in host.options.plugins)
        try:
            saved["object"] = plugin.name if is_named else _place_of(plugin.namespace)
        except Unsavable as reason:
            saved["unsavable"] = str(reason)
    return saved


def _place_of(namespace: Any) -> dict[str, Any]:
    if isinstance(namespace, (types.ModuleType, type)):
        return {"import": name_of(namespace)}
    with contextlib.suppress(Unsavable):
        if not (place := global_name_of(namespace)).startswith(f"{SCRIPT}:"):
            return {"import": place}
    if isinstance(namespace, types.SimpleNamespace):
        raise Unsavable("it is an object with no name in a module")
    return {"object": [name_of(type(namespace)), {}]}


def flag_for(saved: Mapping[str, Any]) -> str:
    """What to pass to ``--plugin``. A script is not offered, since importing it would run it."""
    match saved.get("object"):
        case str(place) | {"import": str(place)} | {"object": [str(place), _]}:
            is_name = re.fullmatch(r"[\w.]{1,200}(:[\w.]{1,200})?", place)
            return place if is_name and place.partition(":")[0] != SCRIPT else ANYWHERE
    return ANYWHERE


class Given:
    """What one ``--plugin`` names: a plugin, or a module that defines ops."""

    def __init__(self, place: str) -> None:
        self.place, self._found = place, pkgutil.resolve_name(place)

    @property
    def is_plugin(self) -> bool:
        if not isinstance(self._found, types.ModuleType):
            return True
        try:
            return bool(implemented_hooks(self._found))
        except PluginError:
            return False

    def is_named_by(self, saved: Mapping[str, Any]) -> bool:
        return self.place == flag_for(saved) or plugin_of(self._found).name == saved["name"]

    def in_place_of(self, saved: Mapping[str, Any], decode: Decoder) -> Any:
        plugin = self._found
        match saved.get("object"):
            case {"object": [_, dict(state)]} if isinstance(plugin, type):
                plugin = _instance(plugin, state, decode)
        if plugin_of(plugin).name != saved["name"]:
            setattr_ = type.__setattr__ if isinstance(plugin, type) else object.__setattr__
            setattr_(plugin, "fxgraft_name", saved["name"])  # its options go by that name
        return plugin


def _instance(kind: type, state: Mapping[str, Any], decode: Decoder) -> Any:
    if not state:
        return kind()
    instance: Any = object.__new__(kind)  # the first release stored an object's attributes
    vars(instance).update({name: decode(value) for name, value in state.items()})
    return instance

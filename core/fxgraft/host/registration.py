"""Registers a loaded plugin with pluggy, after checking its hooks against the specs."""

from __future__ import annotations

import pluggy

from fxgraft import hookspecs
from fxgraft.errors import PluginError, suggest
from fxgraft.host.discovery import Plugin


def hook_names() -> list[str]:
    return [name for name, value in vars(hookspecs).items() if hasattr(value, "fxgraft_spec")]


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("fxgraft")
    manager.add_hookspecs(hookspecs)
    return manager


def register(manager: pluggy.PluginManager, plugin: Plugin) -> dict[str, list[pluggy.HookImpl]]:
    """Return the plugin's implementations by hook, or raise PluginError."""
    try:
        manager.register(plugin.namespace, plugin.name)
    except (pluggy.PluginValidationError, ValueError) as error:
        raise PluginError(" ".join(str(error).split())) from None
    hooks = {}
    for caller in manager.get_hookcallers(plugin.namespace) or ():
        own = [impl for impl in caller.get_hookimpls() if impl.plugin is plugin.namespace]
        if caller.has_spec():
            hooks[caller.name] = own
        elif not all(impl.optionalhook for impl in own):
            raise PluginError(f"unknown hook {caller.name!r}. {suggest(caller.name, hook_names())}")
        if any(i.tryfirst or i.trylast or i.wrapper or i.hookwrapper for i in own):
            raise PluginError(
                f"hook {caller.name!r} uses tryfirst, trylast or a wrapper, which fxgraft does "
                "not support. Set fxgraft_before or fxgraft_after on the plugin instead."
            )
    if not hooks:
        raise PluginError("it implements no hook. Mark each one with @fxgraft.hookimpl.")
    return hooks

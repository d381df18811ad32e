"""Reads hooks off plugins with pluggy, and checks their implementations against the specs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pluggy

from fxgraft import hookspecs
from fxgraft.context import Context
from fxgraft.errors import PluginError, suggest

Specs = dict[str, Sequence[str]]
"""The names of each hook's arguments."""


@dataclass
class Implementation:
    function: Callable[..., Any]
    required: Sequence[str]
    optional: Sequence[str] = ()
    may_be_unknown: bool = False

    def bind(self, ctx: Context) -> Callable[[Mapping[str, Any]], Any]:
        """A function of a question's arguments, which passes on those that this one declares."""
        function = self.function
        if tuple(self.required) == ("node", "ctx"):  # asked three times about every node
            return lambda arguments: function(arguments["node"], ctx)

        def call(arguments: Mapping[str, Any]) -> Any:
            given = {**arguments, "ctx": ctx}
            optional = {name: given[name] for name in self.optional if name in given}
            return function(*map(given.__getitem__, self.required), **optional)

        return call


def declared_hooks(namespace: Any) -> Specs:
    manager = pluggy.PluginManager("fxgraft")
    try:
        manager.add_hookspecs(namespace)
    except ValueError:
        raise PluginError(f"{namespace!r} has no function marked @fxgraft.hookspec.") from None
    return {name: caller.spec.argnames for name, caller in vars(manager.hook).items()}


def hook_names() -> list[str]:
    return list(declared_hooks(hookspecs))


def implemented_hooks(namespace: Any) -> dict[str, list[Implementation]]:
    manager = pluggy.PluginManager("fxgraft")
    manager.register(namespace)
    found = {name: caller.get_hookimpls() for name, caller in vars(manager.hook).items()}
    if not found:
        raise PluginError("it implements no hook. Mark each one with @fxgraft.hookimpl.")
    for name, impls in found.items():
        if any(i.tryfirst or i.trylast or i.wrapper or i.hookwrapper for i in impls):
            raise PluginError(
                f"hook {name!r} uses tryfirst, trylast or a wrapper, which fxgraft does "
                "not support. Set fxgraft_before or fxgraft_after on the plugin instead."
            )
    return {
        name: [Implementation(i.function, i.argnames, i.kwargnames, i.optionalhook) for i in impls]
        for name, impls in found.items()
    }


def check_against(specs: Specs, hooks: Mapping[str, Sequence[Implementation]]) -> None:
    for name, implementations in hooks.items():
        for implementation in implementations:
            if name not in specs and not implementation.may_be_unknown:
                raise PluginError(f"unknown hook {name!r}. {suggest(name, specs)}")
            if name in specs and (extra := set(implementation.required) - set(specs[name])):
                offered = ", ".join(specs[name])
                raise PluginError(f"hook {name}({offered}) has no argument {min(extra)!r}")

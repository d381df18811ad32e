"""The host of one compile: it loads the plugins, configures them and puts them in order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxgraft import hookspecs
from fxgraft.answers import Budget, as_names
from fxgraft.errors import PluginError, describe
from fxgraft.host import options as typed
from fxgraft.host.asking import Asker, Question
from fxgraft.host.containment import PLUGIN_FAULTS
from fxgraft.host.discovery import Plugin, companions, discover
from fxgraft.host.instruments import LOADING, Instrument, Site
from fxgraft.host.journal import Journal
from fxgraft.host.ordering import Ordered, in_order
from fxgraft.host.plans import Goal
from fxgraft.host.registration import (
    Implementation,
    check_against,
    declared_hooks,
    implemented_hooks,
)
from fxgraft.inductor.torch_passes import as_pass, is_torch_pass
from fxgraft.report import Remark


@dataclass(kw_only=True, eq=False)
class Step(Ordered):
    """A plugin's pass, or a driver: a step in which fxgraft itself asks a hook."""

    stage: str = ""
    run: Callable[[Host, Site, GraphModule], bool]
    """Returns whether it changed the graph. It contains the failures of the plugins."""
    wants: Callable[[GraphModule], bool] | None = None


class Host(Asker):
    """Holds all the state of one captured graph's compile, so that none is global."""

    @typed.mention_environment()
    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        *,
        source: str = "",
        warned: set[str] | None = None,
    ) -> None:
        """``source`` stands in where a remark has no line. ``warned`` is as in ``Journal``."""
        self.given, self.settings = options, typed.Settings.read(options)
        super().__init__(self.settings.host, Journal(self._observe, warned), source)
        self.plugins, self.specs = [], declared_hooks(hookspecs)
        self.unavailable, self.advice = {}, {}
        self.instruments += self._make_instruments()
        self.known = discover(self.settings)
        with self.journal.held():  # until the observers are known
            plugins = self._import([plugin for plugin in self.known if plugin.enabled], [])
            plugins = self._import(self._companions(plugins), plugins)
            for plugin in plugins:
                self._contain(plugin, self._declare_hooks)
            for plugin in plugins:
                self._contain(plugin, lambda plugin: check_against(self.specs, plugin.hooks))
                self._configure(plugin)
            self.plugins = in_order(
                (p for p in plugins if p.name not in self.state.failed), "plugin"
            )
        for plugin in reversed(self.implementers("memory_budget")):
            for budget in self.answers_of(plugin, "memory_budget"):
                if isinstance(budget, Budget):
                    self.goal = Goal(plugin.name, budget)
        known = [plugin.name for plugin in self.known]
        for stray in self.settings.strays(known):
            self.settings.refuse(stray, known, self._option_names())

    def _option_names(self) -> Iterator[str]:
        """For a "did you mean". The compile is about to fail, so optional plugins load too."""
        for plugin in self.known:
            if plugin.optional and not plugin.enabled and plugin.name not in self.options.disable:
                with contextlib.suppress(*PLUGIN_FAULTS):
                    [hook] = implemented_hooks(plugin.load())["plugin_options"]
                    plugin.options = hook.function()
            yield from (f"{plugin.name}.{name}" for name in typed.names(plugin.options))

    def compile_options(self) -> dict[str, Any]:
        given = {name: getattr(self.options, name) for name in typed.names(self.options)}
        given["enable"] = tuple(plugin.name for plugin in self.plugins if plugin.optional)
        for plugin in self.plugins:
            names = self.settings.of_plugin(plugin.name)
            given |= {f"{plugin.name}.{n}": typed.given_again(plugin.options, n) for n in names}
        return given

    def _make_instruments(self) -> Sequence[Instrument]:
        return ()

    def drivers(self) -> Iterable[Step]:
        return ()

    def _read_hooks(self, plugin: Plugin) -> dict[str, list[Implementation]]:
        if is_torch_pass(plugin.namespace):
            passes = [as_pass(plugin.name, plugin.namespace)]
            return {"graph_passes": [Implementation(lambda: passes, ())]}
        return implemented_hooks(plugin.namespace)

    def _companions(self, loaded: list[Plugin]) -> list[Plugin]:
        """``only`` names all that is wanted, so it leaves them off."""
        optional = [plugin for plugin in self.known if plugin.optional and not plugin.enabled]
        if self.options.only is not None or not any(p.optional or not p.builtin for p in loaded):
            return []
        names = companions({hook for plugin in loaded for hook in plugin.hooks})
        names -= {*self.options.disable, *(plugin.name for plugin in loaded)}
        found = [plugin for plugin in optional if plugin.name in names]
        for plugin in found:
            plugin.enabled = True
        return found

    def _import(self, plugins: list[Plugin], loaded: list[Plugin]) -> list[Plugin]:
        """Add these to the ``loaded`` ones, those that are installed first."""
        for plugin in sorted(plugins, key=lambda plugin: plugin.distribution is None):
            try:
                plugin.namespace = plugin.load()
            except PLUGIN_FAULTS as error:
                self.fail(plugin.name, f"failed to import: {describe(error)}", LOADING, cause=error)
                continue
            if any(other.namespace is plugin.namespace for other in loaded):
                plugin.enabled = False  # passed by hand, and installed too
                continue
            self._contain(plugin, self._register)
            loaded.append(plugin)
        return loaded

    def _contain(self, plugin: Plugin, action: Callable[[Plugin], None]) -> None:
        try:
            if plugin.name not in self.state.failed:
                action(plugin)
        except PLUGIN_FAULTS as error:
            # An installed plugin may be written for another release; one passed by hand is not.
            if plugin.distribution is None and plugin.name not in self.state.failed:
                raise PluginError(f"plugin {plugin.name!r}: {describe(error)}") from error
            self.fail(plugin.name, describe(error), LOADING, cause=error)

    def _register(self, plugin: Plugin) -> None:
        plugin.hooks = self._read_hooks(plugin)
        plugin.before = as_names(getattr(plugin.namespace, "fxgraft_before", ()))
        plugin.after = as_names(getattr(plugin.namespace, "fxgraft_after", ()))

    def _declare_hooks(self, plugin: Plugin) -> None:
        for specs in self.answers_of(plugin, "plugin_hooks"):
            if taken := specs.keys() & self.specs.keys():
                raise PluginError(f"it declares the hook {min(taken)!r}, which exists already")
            self.specs |= specs

    def _configure(self, plugin: Plugin) -> None:
        *_, schema = None, *self.answers_of(plugin, "plugin_options")
        if plugin.name not in self.state.failed:
            values = self.settings.of_plugin(plugin.name)
            plugin.options = typed.build(schema, values, f"{plugin.name}.")
            plugin.passes = [p for some in self.answers_of(plugin, "graph_passes") for p in some]

    def answers_of(self, plugin: Plugin, hook: str) -> list[Any]:
        """Ask one plugin about itself."""
        return Question(self, hook, LOADING, among=[plugin]).collect({"options": plugin.options})

    def _observe(self, remark: Remark) -> None:
        Question(self, "observe_remark", LOADING).collect({"remark": remark})

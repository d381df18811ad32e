"""The host of one compile: it loads the plugins, asks their hooks and contains their failures."""

from __future__ import annotations

import traceback
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pluggy
from torch.fx import GraphModule, Node

from fxgraft.answers import STAGES, Answer, Pass, Refuse, Scale, Split, as_names
from fxgraft.errors import CompileError, PluginError, describe, suggest
from fxgraft.explain.trace import Trace
from fxgraft.graph.snapshot import Snapshot, metadata_kept
from fxgraft.graph.source import source_of
from fxgraft.host import options as typed
from fxgraft.host.context import Context, Site
from fxgraft.host.discovery import Plugin, discover
from fxgraft.host.journal import Journal
from fxgraft.host.ordering import in_order
from fxgraft.host.registration import hook_names, new_manager, register
from fxgraft.regions import contract
from fxgraft.report import Remark, Status, replay_advice
from fxgraft.reproducers.save import save
from fxgraft.verify.verifier import Mismatch, Verifier

LOADING = Site("load")
_ANSWER_TYPES: dict[str, type] = {"propagate_scale": Scale, "propagate_chunk": Split}
# A module that calls sys.exit() must not end the user's training run.
PLUGIN_FAULTS = (Exception, SystemExit)


@dataclass
class Running:
    """The step that is under way, for a reproducer."""

    step: str
    site: Site
    gm: GraphModule
    before: Snapshot | None = None
    """Set while the graph may be half edited."""


class Host:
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
        self.settings = typed.Settings.read(options)
        self.options = self.settings.host
        self.journal = Journal(self._observe, warned)
        self.source = source
        self.verifier = Verifier() if self.options.verify else None
        self.running: Running | None = None
        self.trace: Trace | None = None
        """Set while ``fxgraft explain`` runs."""
        self.advice: list[tuple[Plugin, str]] = []
        """Under ``verify``, the answers given so far: whose each was, and to what."""
        self.hooks: dict[str, dict[str, list[pluggy.HookImpl]]] = {}
        self.passes: dict[str, list[Pass]] = {}
        self._manager = new_manager()
        self._impls: dict[str, list[tuple[Plugin, pluggy.HookImpl]]] = defaultdict(list)

        self.known = discover(self.options)
        with self.journal.held():  # until the observers are known
            installed_first = sorted(self.known, key=lambda plugin: plugin.distribution is None)
            loaded = [plugin for plugin in installed_first if plugin.enabled and self._load(plugin)]
            self.plugins = in_order(loaded, "plugin")
            for plugin in self.plugins:
                for hook, impls in self.hooks[plugin.name].items():
                    self._impls[hook] += [(plugin, impl) for impl in impls]
        self.settings.check_owners(
            (plugin.name for plugin in self.known),
            (f"{p.name}.{name}" for p in self.plugins for name in typed.names(p.options)),
        )

    def _load(self, plugin: Plugin) -> bool:
        try:
            plugin.namespace = plugin.load()
        except PLUGIN_FAULTS as error:
            self.fail(plugin.name, f"failed to import: {describe(error)}", LOADING, cause=error)
            return False
        if plugin.distribution is None and self._manager.is_registered(plugin.namespace):
            plugin.enabled = False  # passed by hand, and installed too
            return False
        try:
            self.hooks[plugin.name] = register(self._manager, plugin)
        except PLUGIN_FAULTS as error:
            # An installed plugin may be written for another release; one passed by hand is not.
            if plugin.distribution is None:
                raise PluginError(f"plugin {plugin.name!r}: {describe(error)}") from error
            self.fail(plugin.name, describe(error), LOADING, cause=error)
            return False
        return self._configure(plugin)

    def _configure(self, plugin: Plugin) -> bool:
        hooks, schema = self.hooks[plugin.name], None
        try:
            plugin.before = as_names(getattr(plugin.namespace, "fxgraft_before", ()))
            plugin.after = as_names(getattr(plugin.namespace, "fxgraft_after", ()))
            for impl in hooks.get("plugin_options", ()):
                typed.check_schema(schema := call(impl, {}))
        except PLUGIN_FAULTS as error:
            self.fail(plugin.name, f"plugin_options: {describe(error)}", LOADING, cause=error)
            return False
        values = self.settings.of_plugin(plugin.name)
        plugin.options = typed.build(schema, values, f"{plugin.name}.")
        try:
            answers = [call(i, {"options": plugin.options}) for i in hooks.get("graph_passes", ())]
            passes = [p for a in answers if a is not None for p in _as_passes(a)]
        except PLUGIN_FAULTS as error:
            self.fail(plugin.name, f"graph_passes: {describe(error)}", LOADING, cause=error)
            return False
        self.passes[plugin.name] = passes
        return True

    def implementations(self, hook: str) -> list[tuple[Plugin, pluggy.HookImpl]]:
        """The implementations of ``hook`` in the order of asking, less those that have failed."""
        return [pair for pair in self._impls[hook] if pair[0].name not in self.journal.failed]

    def ask(
        self, hook: str, site: Site, arguments: Mapping[str, Any], *, quiet: bool = False
    ) -> Answer | None:
        """Return the first answer to ``hook``. A plugin that fails is passed over.

        pluggy's own call loop is not used: it gives every plugin the same ``ctx``, stops at the
        first exception, and does not say who answered.
        """
        self._check_question(hook, arguments)
        source = source_of(arguments["node"]) if "node" in arguments else ""
        for plugin, impl in self.implementations(hook):
            try:
                with metadata_kept(() if plugin.builtin else _nodes_at_hand(arguments)):
                    value = call(impl, {**arguments, "ctx": Context(self, plugin, site)})
                check_answer(hook, value)
                if hook == "detect_regions" and not isinstance(value, Refuse | None):
                    contract(arguments["gm"], value)
            except PLUGIN_FAULTS as error:
                message = f"{hook}: {describe(error)}"
                self.fail(plugin.name, message, site, source=source, cause=error)
                continue
            if isinstance(value, Refuse) and not quiet:
                self.remark(plugin.name, "declined", value.reason, site, source=source)
            if self.verifier and not isinstance(value, Refuse | None):
                about = f" for {arguments['node'].target}" if "node" in arguments else ""
                self.advice.append((plugin, hook + about))
            if value is not None:
                return Answer(value, plugin.name)
        return None

    def _check_question(self, hook: str, arguments: Mapping[str, Any]) -> None:
        spec = getattr(getattr(self._manager.hook, hook, None), "spec", None)
        if spec is None:
            raise PluginError(f"unknown hook {hook!r}. {suggest(hook, hook_names())}")
        if {*arguments, "ctx"} != set(spec.argnames):
            raise PluginError(f"hook {hook!r} takes {spec.argnames}, not {tuple(arguments)}")

    def remark(
        self,
        plugin: str,
        status: Status,
        message: str,
        site: Site,
        *,
        source: str = "",
        data: Mapping[str, Any] | None = None,
    ) -> None:
        source = source or self.source
        self.journal.add(
            Remark(plugin, status, message, source, False, site.stage, site.phase, data or {})
        )
        if self.verifier and status == "applied" and site.stage not in STAGES:
            self.unchecked(plugin, "the generated code", "it is no change to a graph", site)

    def unchecked(
        self, plugin: str, label: str, reason: str, site: Site, *, source: str = ""
    ) -> None:
        """Say that ``verify`` lets a change stand without having checked it."""
        message = f"verify cannot check {label} of plugin {plugin!r}: {reason}"
        self.remark("fxgraft", "declined", message, site, source=source, data={"unchecked": plugin})

    def fail(
        self,
        plugin: str,
        message: str,
        site: Site,
        *,
        source: str = "",
        cause: BaseException | None = None,
        data: Mapping[str, Any] | None = None,
    ) -> None:
        """Take ``plugin`` out of this compile and report why, or raise if the user asked to."""
        if isinstance(cause, (CompileError, _Raised)):
            raise cause
        data = dict(data or {})
        if isinstance(cause, Mismatch):
            data["mismatch"] = cause.details
        elif cause is not None:
            data["traceback"] = "".join(traceback.format_exception(cause))
        if self.options.reproducers and (self.running or site == LOADING):
            data |= save(self, plugin, message, source or self.source, cause)
        if self.options.on_error == "raise":
            where = source or self.source
            remark = Remark(plugin, "failed", message, where, False, site.stage, site.phase, data)
            self.journal.add(remark, warn=False)
            raise _Raised(f"plugin {remark}\n{replay_advice(data)}".rstrip()) from cause
        self.remark(plugin, "failed", message, site, source=source, data=data)

    def _observe(self, remark: Remark) -> None:
        for plugin, impl in self.implementations("observe_remark"):
            try:
                call(impl, {"remark": remark})
            except PLUGIN_FAULTS as error:
                self.journal.failed.add(plugin.name)  # or it would be shown its own failure
                self.fail(plugin.name, f"observe_remark: {describe(error)}", LOADING, cause=error)


def _nodes_at_hand(arguments: Mapping[str, Any]) -> Iterable[Node]:
    if node := arguments.get("node"):
        return [node, *node.all_input_nodes]
    return arguments["gm"].graph.nodes if "gm" in arguments else ()


class _Raised(PluginError):
    """A failure under ``on_error="raise"``, on its way out through the passes that asked."""


def call(impl: pluggy.HookImpl, arguments: Mapping[str, Any]) -> Any:
    """Call a hook implementation with those of ``arguments`` that it declares."""
    optional = {name: arguments[name] for name in impl.kwargnames if name in arguments}
    return impl.function(*(arguments[name] for name in impl.argnames), **optional)


def check_answer(hook: str, value: Any) -> None:
    if value is False:
        raise PluginError("returned False. Return None to pass, or fxgraft.Refuse(reason).")
    expected = _ANSWER_TYPES.get(hook, object)
    if value is not None and not isinstance(value, (expected, Refuse)):
        raise PluginError(f"returned {value!r}, not a {expected.__name__}, a Refuse or None.")


def _as_passes(answer: Any) -> list[Pass]:
    passes = [answer] if isinstance(answer, Pass) else list(answer)
    for item in passes:
        if not isinstance(item, Pass):
            raise PluginError(f"returned {item!r}, not a fxgraft.Pass.")
    return passes

"""The isolated host: it holds the plugins that it is given, and generates no code."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft.answers import STAGES, Pass, Stage
from fxgraft.errors import OptionError, suggest
from fxgraft.graph.editor import copy_graph
from fxgraft.hookspecs import hookimpl
from fxgraft.host.discovery import entry_points
from fxgraft.host.host import Step
from fxgraft.host.instruments import Site
from fxgraft.host.pipeline import Pipeline
from fxgraft.report import Remark
from fxgraft.testing.calls import Call, RecordingHost

_DEFAULTS: dict[str, Any] = {"on_error": "raise", "reproducers": False}
_PHASES = {
    "pre_grad": ("forward",),
    "joint": ("joint", "inference"),
    "post_grad": ("forward", "backward", "inference"),
    "schedule": ("forward", "backward", "inference"),
}
# Where a hook is asked in a real compile, if not at the joint stage.
_STAGE_OF = {
    "match_pattern": "post_grad",
    "detect_regions": "schedule",
    "codegen_wrapper": "wrapper",
}


def plugin(name: str, *passes: Pass, **members: Any) -> Any:
    """A plugin with these passes. Callable members become hooks, and others attributes."""
    members = {key: hookimpl(item) if callable(item) else item for key, item in members.items()}
    if passes:
        members["graph_passes"] = hookimpl(lambda: passes)
    return types.SimpleNamespace(fxgraft_name=name, **members)


@dataclass
class Sighting:
    """One graph as it entered a stage and as it left, with the inputs that it was then run on."""

    before: GraphModule
    after: GraphModule | None = None
    inputs: list[Any] | None = None


class Host:
    """A host with only these plugins: modules, objects, or the names of installed ones.

    ``options`` are those of ``torch.compile``. The environment's are ignored, and a plugin's
    failure raises unless ``on_error`` says otherwise.
    """

    def __init__(self, *plugins: Any, options: Mapping[str, Any] | None = None) -> None:
        self.calls: list[Call] = []
        """Every hook call so far, in order."""
        self._journals: list[list[Remark]] = []
        self._given = given = [_installed_name(item) or item for item in plugins]
        options = _DEFAULTS | dict(options or {})
        self._options: dict[str, Any] = options
        only = options.get("only", ())
        names = [item for item in given if isinstance(item, str)]
        options["only"] = None if only is None else [*names, *only]
        extras = [item for item in given if not isinstance(item, str)]
        options["plugins"] = [*extras, *options.get("plugins", ())]
        self._asked: RecordingHost | None = None

    @property
    def remarks(self) -> list[Remark]:
        """Every remark so far."""
        return [remark for remarks in self._journals for remark in remarks]

    def ask(self, hook: str, **arguments: Any) -> Any:
        """The first answer to ``hook``, or None. The host supplies ``ctx``."""
        if self._asked is None or self._asked.state.failed:
            self._asked = self._start()
        answers = self._asked.ask(hook, Site(_STAGE_OF.get(hook, "joint"), "inference"), arguments)
        return answers[0].value if answers else None

    def run(
        self, gm: GraphModule, stage: Stage = "post_grad", phase: str | None = None
    ) -> list[Remark]:
        """Run one stage on ``gm``, in place, and return its remarks.

        ``phase`` defaults to the one that ``gm`` was traced in, or else to "inference".
        """
        _check_site(stage, phase)
        traced = gm.meta.get("fxgraft_phase")
        phase = phase or (traced if traced in _PHASES[stage] else _PHASES[stage][-1])
        host = self._start()
        Pipeline(host).run(Site(stage, phase), gm)
        return host.journal.remarks

    def compile(self, fn: Callable[..., Any], **kwargs: Any) -> Callable[..., Any]:
        """``torch.compile`` with every stage and the partitioner. Graphs then run op by op."""
        return torch.compile(fn, backend=self._backend(), **kwargs)

    def trace(
        self,
        fn: Callable[..., Any],
        *args: Any,
        stage: Stage = "post_grad",
        phase: str | None = None,
        dynamic: bool = False,
    ) -> GraphModule:
        """The graph that ``stage`` is given when ``fn(*args)`` is compiled. Nothing is run.

        The plugins act in the earlier stages. After autograd, a function with gradients has two
        graphs: ``phase="backward"`` picks the second.
        """
        from fxgraft.backend.dry_run import fresh_capture

        _check_site(stage, phase)
        seen: dict[str, Sighting] = {}
        backend = self._backend(stage, seen, runnable=False)
        try:
            with fresh_capture():
                torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
        except _Traced:
            pass
        phase = phase or next(iter(seen), None)
        if phase not in seen:
            found = f"only {' and '.join(seen)}" if seen else "no graph"
            raise OptionError(
                f"the {stage} stage saw {found}. A graph needs a tensor op, and has a backward "
                "only if an input or a parameter requires grad."
            )
        return seen[phase].before

    @property
    def _subject(self) -> str:
        """The name of the plugin that the checkers judge."""
        if not self._given:
            raise OptionError("a checker tests the host's first plugin, and this host has none")
        if isinstance(first := self._given[0], str):
            return first
        return next(known.name for known in self._start([]).known if known.namespace is first)

    def _start(self, calls: list[Call] | None = None, **overrides: Any) -> RecordingHost:
        """A real host, which like any serves one captured graph."""
        if calls is None:
            return RecordingHost(self._options | overrides, self.calls, self._journals)
        return RecordingHost(self._options | overrides, calls, [])

    def _backend(
        self,
        stage: Stage | None = None,
        seen: dict[str, Sighting] | None = None,
        *,
        runnable: bool = True,
        last_joint_step: Step | None = None,
        **overrides: Any,
    ) -> Callable[..., Any]:
        """A ``torch.compile`` backend, which puts the graphs of ``stage`` in ``seen`` by phase."""
        from fxgraft.backend.dry_run import DryRun

        def backend(
            gm: GraphModule, inputs: Sequence[Any], mode: str | None = None, **unused: Any
        ) -> Callable[..., Any]:
            run = DryRun(self._start(**overrides), gm, runnable=runnable)
            run.pipeline.steps["joint"] += filter(None, [last_joint_step])
            if stage is not None and seen is not None:
                seen.clear()
                _watch(run, stage, seen, stop=not runnable)
            compiled = run.compile(inputs, mode)
            return compiled if runnable else _stop

        return backend


class _Traced(BaseException):
    """Ends a trace in place of running it."""


def _stop(*args: Any) -> None:
    raise _Traced


def _watch(run: Any, stage: Stage, seen: dict[str, Sighting], *, stop: bool) -> None:
    originals: dict[str, GraphModule] = {}

    def enter(host: Any, site: Site, gm: GraphModule) -> bool:
        # A stage also runs on each body of a higher-order op, before or after the whole.
        if site.phase not in originals or gm not in originals[site.phase].modules():
            for phase in [phase for phase, body in originals.items() if body in gm.modules()]:
                del originals[phase], seen[phase]
            originals[site.phase], seen[site.phase] = gm, Sighting(copy_graph(gm))
            seen[site.phase].before.meta["fxgraft_phase"] = site.phase
        return False

    def leave(host: Any, site: Site, gm: GraphModule) -> bool:
        if originals.get(site.phase) is gm:
            seen[site.phase].after = copy_graph(gm)
        return False

    def on_call(phase: str, inputs: Sequence[Any]) -> None:
        if phase in seen:
            seen[phase].inputs = [x.detach().clone() if torch.is_tensor(x) else x for x in inputs]

    first, last = (Step(name="watch", origin="", group="fxgraft", run=f) for f in (enter, leave))
    steps = run.pipeline.steps
    steps[stage] = [first] if stop else [first, *steps[stage], last]
    if stop:
        for later in STAGES[STAGES.index(stage) + 1 :]:
            steps[later] = []
    run.on_call = on_call


def _check_site(stage: str, phase: str | None) -> None:
    if stage not in STAGES:
        raise OptionError(f"unknown stage {stage!r}. {suggest(stage, STAGES)}")
    if phase is not None and phase not in _PHASES[stage]:
        choices = _PHASES[stage]
        raise OptionError(f"the {stage} stage has no phase {phase!r}. {suggest(phase, choices)}")


def _installed_name(item: Any) -> str | None:
    """An installed module goes by its entry point's name, as its options do."""
    if not isinstance(item, types.ModuleType):
        return None
    return next((point.name for point in entry_points() if point.value == item.__name__), None)

"""``fxgraft.inductor_config``: the stages as Inductor settings, for a compile that is not ours.

Inductor calls a pass with a graph and nothing else. The pre_grad setting sees each captured graph
first, so that is where a compile begins. The later passes find it again on torch's tracing context,
which torch keeps until the backward is compiled.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch._aot_autograd.logging_utils import get_aot_compilation_context
from torch._inductor import config
from torch.fx import Graph, GraphModule

from fxgraft.backend import backward_marks, seams
from fxgraft.backend.adapter import StagePass
from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.callers import already_warned
from fxgraft.backend.compiling import Compile
from fxgraft.backend.config import config_patches
from fxgraft.backend.outside import leave_the_backend
from fxgraft.graph.source import first_source
from fxgraft.graph.subgraphs import is_subgraph, mark_subgraphs

_ENTRY = "fxgraft.inductor_config"
_thread = threading.local()
"""``latest`` is the compile that this thread last worked for."""


def inductor_config(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    options = dict(options or {})
    settings = config_patches(None, StandardHost(options).options.inductor)
    missing = seams.probe(seams.OF_EVERY_COMPILE)
    seams.warn_once(missing)
    compiles = _Compiles(options, missing)
    for stage, seam in {"pre_grad": "pre_grad_custom_pass", **seams.STAGE_SETTINGS}.items():
        if stage not in missing:
            settings[seam] = (_EarlyPass if stage == "pre_grad" else StagePass)(
                partial(compiles.run, stage),
                compiles.key,
                users=settings.get(seam, getattr(config, seam)),
                is_inference=lambda: _phase() == "inference",
            )
    if hasattr(config, "pre_grad_pass_timing"):  # before the cache is looked in
        settings["pre_grad_pass_timing"] = "early"
    return settings


class _EarlyPass(StagePass):
    def __reduce__(self) -> tuple[Any, ...]:
        """torch 2.11 pickles this one setting into its cache key, and does not ask for its uuid."""
        return str, (repr(self.uuid()),)


def _phase() -> str:
    names = get_aot_compilation_context()[0]
    return names[-1].rpartition("_")[2] if names else "inference"


class _Guest(Compile):
    """Inductor drives it, stage by stage."""

    key: str | None = None

    def begin(self) -> None:
        self.run_pre_grad([])
        backward_marks.annotate_calls(self.gm)
        self.key = self._key(self.gm)

    def run_stage(self, stage: str, graph: Graph) -> None:
        self._phase, gm = _phase(), graph.owning_module
        if gm is not None and not is_subgraph(gm):
            mark_subgraphs(gm)
        self._run_stage(stage, graph)

    def replay(self) -> None:
        self._ledger.replay()


class _Compiles:
    def __init__(self, options: Mapping[str, Any], missing: Mapping[str, str]) -> None:
        self._options, self._missing = options, missing
        self._outside_a_trace = threading.local()

    def _place(self) -> dict[str, Any]:
        return vars(torch._guards.TracingContext.try_get() or self._outside_a_trace)

    def current(self) -> _Guest | None:
        owner, guest = self._place().get("_fxgraft", (None, None))
        if owner is not self:
            return None
        _thread.latest = guest
        # Remarks that come from a cache entry are there once Inductor has returned.
        if _replay not in callback_handler.end_callbacks:
            callback_handler.register_end_callback(_replay)
        return guest

    def key(self) -> str | None:
        guest = self.current()
        return guest.key if guest else None

    def run(self, stage: str, graph: Graph) -> None:
        gm = graph.owning_module
        assert gm is not None
        if stage != "pre_grad":
            (self.current() or self._start(gm)).run_stage(stage, graph)
        elif not _is_body(gm):  # bodies are visited with the graph that holds them
            self._start(gm).begin()

    def _start(self, gm: GraphModule) -> _Guest:
        _replay()
        source = first_source(gm.graph.nodes)
        host = StandardHost(self._options, source=source, warned=already_warned())
        host.attach_explain()
        leave_the_backend(host, _ENTRY)
        guest = _Guest(host, gm, self._missing)
        self._place()["_fxgraft"] = self, guest
        self.current()
        return guest


def _replay(*unused: Any) -> None:
    if guest := vars(_thread).pop("latest", None):
        guest.replay()


def _is_body(gm: GraphModule) -> bool:
    try:
        installed = InstructionTranslator.current_tx().output.nn_modules.values()
    except AttributeError:  # Dynamo is not the caller
        return False
    return any(gm in body.modules() for body in installed if isinstance(body, GraphModule))

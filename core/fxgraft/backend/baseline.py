"""The timelines of the code that plain Inductor would generate for a captured graph."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config
from torch.fx import GraphModule

from fxgraft.backend.adapter import StagePass, phase_of
from fxgraft.backend.handover import Handover
from fxgraft.backend.recording import Recorder
from fxgraft.backend.seams import STAGE_SETTINGS
from fxgraft.graph import Timeline
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.subgraphs import mark_subgraphs

_AUTOGRAD = {"force_non_lazy_backward_lowering": True, "activation_memory_budget": 1.0}
_INDUCTOR = {"triton.cudagraphs": False, "cpp_wrapper": False, "memory_planning": False}


def inductors_timelines(
    gm: GraphModule,
    inputs: Sequence[Any],
    patches: Mapping[str, Any],
    room: int | None,
    handover: Handover,
) -> dict[str, Timeline]:
    """By phase. There are none if Inductor fails. The code is generated, and never compiled."""
    timelines: dict[str, Timeline] = {}
    recorder, phase = Recorder(timelines.__setitem__, room, is_dry=True), ""

    def inner(half: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        nonlocal phase
        mark_subgraphs(half)
        recorder.begin(half, phase := phase_of(kwargs))
        return compile_fx.compile_fx_inner(half, inputs, **kwargs)

    settings = {**patches, **_INDUCTOR}
    for stage, run in (("joint", handover.mark), ("schedule", lambda g: recorder.mark(g, phase))):
        users = patches.get(seam := STAGE_SETTINGS[stage], getattr(config, seam))
        settings[seam] = StagePass(run, lambda: None, users, lambda: phase == "inference")
    try:
        with functorch_config.patch(_AUTOGRAD):  # type: ignore[attr-defined]
            compile_fx.compile_fx(copy_graph(gm), inputs, inner, config_patches=settings)
    except RestartAnalysis:
        raise
    except Exception:  # a plugin may be what lets this graph compile
        logging.getLogger("fxgraft").debug("plain Inductor fails on this graph", exc_info=True)
        return {}
    return timelines

"""The timelines of the code that plain Inductor would generate for a captured graph.

That code is never compiled, so no cache of Inductor's holds it. Its timelines get a file instead.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config
from torch.fx import GraphModule

from fxgraft.backend.adapter import StagePass, phase_of
from fxgraft.backend.recording import Recorder
from fxgraft.backend.seams import STAGE_SETTINGS
from fxgraft.formats import write_whole
from fxgraft.graph import Mode, Timeline
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.subgraphs import mark_subgraphs
from fxgraft.inductor.saving import cache_folder

_AUTOGRAD = {"force_non_lazy_backward_lowering": True, "activation_memory_budget": 1.0}
_INDUCTOR = {"triton.cudagraphs": False, "cpp_wrapper": False, "memory_planning": False}


def inductors_timelines(
    gm: GraphModule,
    inputs: Sequence[Any],
    patches: Mapping[str, Any],
    room: int | None,
    key: str | None,
) -> dict[str, Timeline]:
    """By phase. There are none if Inductor fails. ``key`` describes the graph, if anything can."""
    path = None
    with config.patch(dict(patches)):
        if key and config.fx_graph_cache and not config.force_disable_caches:
            path = cache_folder() / "fxgraft" / "baselines" / f"{_digest(key, inputs)}.json"
    if path is not None:
        # A file that is missing or damaged only costs the time to make it again.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            saved = json.loads(path.read_bytes())
            return {phase: Timeline.from_json(found) for phase, found in saved.items()}
    timelines = _generate(gm, inputs, patches, room)
    if path is not None and timelines:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, json.dumps({phase: t.as_json() for phase, t in timelines.items()}))
    return timelines


def _digest(key: str, inputs: Sequence[Any]) -> str:
    """``key`` covers fxgraft's own source, so the files need no version."""
    layouts = [
        (type(x).__name__, x.dtype, x.device, x.shape, x.stride(), x.requires_grad)
        if isinstance(x, torch.Tensor)
        else str(x)
        for x in inputs
    ]
    settings = (config.save_config_portable(), functorch_config.save_config_portable())  # type: ignore[attr-defined]
    plain = [{k: v for k, v in each.items() if " at 0x" not in repr(v)} for each in settings]
    state = (torch.__version__, torch.get_num_threads(), Mode.current())
    return hashlib.sha256(repr((key, layouts, plain, state)).encode()).hexdigest()[:32]


def _generate(
    gm: GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any], room: int | None
) -> dict[str, Timeline]:
    timelines: dict[str, Timeline] = {}
    recorder, phase = Recorder(timelines.__setitem__, room, is_dry=True), ""

    def inner(half: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        nonlocal phase
        mark_subgraphs(half)
        recorder.begin(half, phase := phase_of(kwargs))
        return compile_fx.compile_fx_inner(half, inputs, **kwargs)

    seam = STAGE_SETTINGS["schedule"]
    last = StagePass(
        lambda graph: recorder.mark(graph, phase),
        key=lambda: None,
        users=patches.get(seam, getattr(config, seam)),
        is_inference=lambda: phase == "inference",
    )
    try:
        with functorch_config.patch(_AUTOGRAD):  # type: ignore[attr-defined]
            settings = {**patches, **_INDUCTOR, seam: last}
            compile_fx.compile_fx(copy_graph(gm), inputs, inner, config_patches=settings)
    except RestartAnalysis:
        raise
    except Exception:  # a plugin may be what lets this graph compile
        logging.getLogger("fxgraft").debug("plain Inductor fails on this graph", exc_info=True)
        return {}
    return timelines

"""The ``torch.compile`` backend. It loads the rest only once it knows what this torch offers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft.backend import seams
from fxgraft.collector import collector_paused


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    **unused: Any,
) -> Callable[..., Any]:
    with collector_paused():  # the first probe imports Inductor
        missing = seams.probe(seams.OF_EVERY_COMPILE)
    seams.warn_once(missing)
    if "backend" in missing:
        return torch._dynamo.lookup_backend("inductor")(gm, list(example_inputs))
    from fxgraft.backend.captured import compile_graph

    compile_it = partial(compile_graph, gm, example_inputs, options, mode, missing)
    for kind in map(type, example_inputs):
        if hasattr(kind, "fxgraft_run_graph"):  # a stand-in that replace_outputs has made
            return kind.fxgraft_run_graph(gm, compile_it)
    return compile_it()


def followed_inductor(
    gm: GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """Plain Inductor, for a script whose step ``fxgraft explain`` is to follow."""
    wrapper = torch._TorchCompileInductorWrapper(
        settings.get("mode"), settings.get("options"), None
    )
    compile_it = partial(wrapper, gm, example_inputs)
    if seams.probe(["backend", "joint", "schedule", "allocations"]):
        return compile_it()
    from fxgraft.backend.captured import follow_other

    return follow_other(gm, example_inputs, compile_it)


def _reset() -> None:
    """``torch.compiler.reset()`` calls this, to free the CUDA graphs of "reduce-overhead"."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


backend.reset = _reset  # type: ignore[attr-defined]

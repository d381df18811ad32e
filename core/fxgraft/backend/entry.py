"""The ``torch.compile`` backend. It loads the rest only once it knows what this torch offers."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft.backend import seams


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    **unused: Any,
) -> Callable[..., Any]:
    with _collector_paused():
        missing = seams.probe(seams.OF_EVERY_COMPILE)
    seams.warn_once(missing)
    if "backend" in missing:
        return torch._dynamo.lookup_backend("inductor")(gm, list(example_inputs))
    from fxgraft.backend.compiling import compile_graph

    compile_it = partial(compile_graph, gm, example_inputs, options, mode, missing)
    for kind in map(type, example_inputs):
        if hasattr(kind, "fxgraft_run_graph"):  # a stand-in that replace_outputs has made
            return kind.fxgraft_run_graph(gm, compile_it)
    return compile_it()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The first probe imports Inductor. That makes no garbage, yet sets off full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _reset() -> None:
    """``torch.compiler.reset()`` calls this, to free the CUDA graphs of "reduce-overhead"."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


backend.reset = _reset  # type: ignore[attr-defined]

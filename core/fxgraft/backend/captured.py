"""A captured graph's way to a compiled function: whole or in pieces, with a budget or without."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._inductor import config
from torch.fx import GraphModule

from fxgraft.backend import backward_marks
from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.callers import already_warned, is_saving
from fxgraft.backend.compiling import Compile, noting_errors
from fxgraft.backend.config import config_patches
from fxgraft.backend.resizing import Resizing
from fxgraft.drivers import autograd_settings
from fxgraft.graph.source import first_source
from fxgraft.inductor.meters import unseen


def compile_graph(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None,
    mode: str | None,
    missing: Mapping[str, str],
) -> Callable[..., Any]:
    host = StandardHost(options, source=first_source(gm.graph.nodes), warned=already_warned())
    host.attach_explain()
    if host.verifier:
        host.verifier.capture(example_inputs)
    with noting_errors(host), unseen():
        patches = config_patches(mode, host.options.inductor)
        return run(Compile(host, gm, missing), example_inputs, patches)


def run(whole: Compile, inputs: Sequence[Any], patches: dict[str, Any]) -> Callable[..., Any]:
    host, gm = whole.host, whole.gm
    if precomputed := whole.run_pre_grad(inputs):
        inputs = [*inputs, *precomputed.examples]
    backward_marks.annotate_calls(gm)
    if patches.get("triton.cudagraphs", config.triton.cudagraphs):
        host.unavailable["copy_saved"] = "a CUDA graph needs them at fixed addresses"
    with autograd_settings.applied(host, gm) as is_cacheable:
        whole.is_cacheable &= is_cacheable
        compiled, wrapped = _compile(whole, inputs, patches)
    if wrapped is not compiled and is_saving():
        from fxgraft.backend.serializable import Serializable

        return Serializable(compiled, host.state)
    return host.outputs.wrap(precomputed.wrap(wrapped) if precomputed else wrapped)


def _compile(whole: Compile, inputs: Sequence[Any], patches: dict[str, Any]) -> tuple[Any, Any]:
    """The compiled graph, bare and wrapped. What most compiles never need is imported late."""
    host, cutting = whole.host, None
    is_judged = host.goal is not None and whole.can_judge()
    # Only their generated code tells how much memory the pieces take together.
    if host.implementers("propose_cuts") and (is_judged or not host.goal):
        from fxgraft.backend.pieces.cutting import cut

        cutting = cut(host, whole.gm, patches)
    if is_judged:
        from fxgraft.backend.budgeting import Budgeting

        return Budgeting(whole, patches, cutting).run(inputs)
    return Resizing(whole, patches, cutting).run(inputs)

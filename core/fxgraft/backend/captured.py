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
from fxgraft.explain import trace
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
        whole, explained = Compile(host, gm, missing), trace.session()
        if (
            not (host.trace and explained and whole.can_judge())
            or explained.use_cache
            or is_saving()
        ):
            return run(whole, example_inputs, patches)
        from fxgraft.backend.surveying import Surveyor

        # A script may die before its backward, which the report must show all the same.
        whole.is_eager, surveyor = True, Surveyor(explained, gm, example_inputs)
        return surveyor.follow(run(whole, example_inputs, patches), host.trace.present, run)


def follow_other(
    gm: GraphModule, example_inputs: Sequence[Any], compile_it: Callable[[], Any]
) -> Callable[..., Any]:
    """What ``compile_it`` gives, which is Inductor's code for this graph."""
    from fxgraft.backend.surveying import Surveyor

    if (explained := trace.session()) is None:
        return compile_it()
    with unseen():
        timelines = (surveyor := Surveyor(explained, gm, example_inputs)).inductors()
        return surveyor.follow(compile_it(), lambda: timelines, run)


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

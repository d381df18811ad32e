"""The pre_grad stage: retraces Dynamo's graph to ATen ops, with autograd still to come."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Interpreter, traceback
from torch.fx.experimental.proxy_tensor import make_fx

from fxgraft.host.context import Site
from fxgraft.host.pipeline import Pipeline

SITE = Site("pre_grad", "forward")


def run_pre_grad(pipeline: Pipeline, gm: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """Return the graph to compile: the original, unless a pass changed the retraced one."""
    steps = pipeline.steps["pre_grad"]
    if not steps:
        return gm
    try:
        traced = _retrace(gm, inputs)
    except Exception as error:
        reason = f"the graph cannot be retraced for the pre_grad stage: {error}".partition("\n")[0]
        for plugin in dict.fromkeys(step.group for step in steps):
            pipeline.host.remark(plugin, "declined", reason, SITE)
        return gm
    if not pipeline.run(SITE, traced):
        return gm
    # AOTAutograd reads what Dynamo knows of the inputs from the module and its placeholders.
    traced.meta.update(gm.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(gm, name):
            setattr(traced, name, getattr(gm, name))
    for new, old in zip(*(g.graph.find_nodes(op="placeholder") for g in (traced, gm))):
        new.meta = old.meta | new.meta
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    return traced


def _retrace(gm: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    mode = detect_fake_mode(inputs)
    assert mode is not None
    contexts = torch._guards.TracingContext.get().tensor_to_context
    fakes = [
        mode.from_tensor(x, symbolic_context=contexts.get(x)) if isinstance(x, torch.Tensor) else x
        for x in inputs
    ]
    with (
        mode,
        enable_python_dispatcher(),
        traceback.preserve_node_meta(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
    ):
        return make_fx(lambda *args: Interpreter(gm).run(*args), pre_dispatch=True)(*fakes)

"""``fxgraft.transform``: the stages that need no compiler, on a graph that the caller holds."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxgraft.backend import exporting
from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.key import cache_key
from fxgraft.backend.outside import leave_the_backend
from fxgraft.backend.precompute import Precomputed
from fxgraft.backend.retrace import run_pre_grad
from fxgraft.errors import FxgraftError
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.source import first_source
from fxgraft.graph.subgraphs import graph_modules, mark_subgraphs
from fxgraft.host.instruments import LOADING, Site
from fxgraft.host.pipeline import Pipeline

_ENTRY = "fxgraft.transform"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def transform(program: Any, options: Mapping[str, Any] | None = None) -> Any:
    if not isinstance(program, (ExportedProgram, GraphModule)):
        kind = type(program).__name__
        raise FxgraftError(f"{_ENTRY} takes an ExportedProgram or a GraphModule, not a {kind}")
    gm = copy_graph(program if isinstance(program, GraphModule) else program.graph_module)
    inputs = gm.graph.find_nodes(op="placeholder")
    is_dynamos = any("example_value" in n.meta and "val" not in n.meta for n in inputs)
    if not is_dynamos:
        exporting.to_captured(gm)
    host = StandardHost(options, source=first_source(gm.graph.nodes))
    host.attach_explain()
    if isinstance(program, ExportedProgram):
        host.instruments.insert(0, exporting.Exportable())
    leave_the_backend(host, _ENTRY, also=["lowering"])
    pipeline = Pipeline(host)
    with torch.set_grad_enabled(is_dynamos and torch.is_grad_enabled()):
        run_pre_grad(pipeline, gm, partial(Precomputed(host, []).hoist, fake_mode=None))
        if not is_dynamos:
            exporting.from_captured(gm)
        _run_the_rest(pipeline, gm, is_dynamos)
    gm.meta["fxgraft_cache_key"] = cache_key(host, gm)
    gm.recompile()
    if isinstance(program, GraphModule):
        return gm
    return exporting.rebuilt(program, gm, copy.deepcopy(program.graph_signature))


def _run_the_rest(pipeline: Pipeline, gm: GraphModule, is_dynamos: bool) -> None:
    """A post_grad pass counts on a functional, decomposed graph, and gets no other."""
    host = pipeline.host
    reasons = dict.fromkeys(("joint", "schedule"), "it is part of a compile by Inductor")
    if is_dynamos or any(map(_is_from_before_autograd, graph_modules(gm))):
        reasons["post_grad"] = (
            "the graph is not functional and decomposed, as after program.run_decompositions()"
        )
    for stage, reason in reasons.items():
        for plugin in dict.fromkeys(step.group for step in pipeline.steps[stage]):
            message = f"the {stage} stage cannot run in {_ENTRY}, since {reason}. "
            message += "It runs under fxgraft.inductor_config"
            host.remark(plugin, "declined", message, LOADING, data={"stage": stage})
    if "post_grad" in reasons:
        return
    # A built-in's later passes only carry out what its joint passes have planned.
    planners = {step.group for step in pipeline.steps["joint"] if step.builtin}
    pipeline.steps["post_grad"] = [
        step for step in pipeline.steps["post_grad"] if step.group not in planners
    ]
    mark_subgraphs(gm)
    for module in reversed(graph_modules(gm)):
        pipeline.run(Site("post_grad", "inference"), module)


def _is_from_before_autograd(gm: GraphModule) -> bool:
    ops = (node.target for node in gm.graph.nodes if isinstance(node.target, OpOverload))
    return any(
        op._schema.is_mutable
        or (
            op.has_kernel_for_dispatch_key(_COMPOSITE)
            and op.namespace == "aten"
            and "sym_" not in op.name()
        )
        for op in ops
    )

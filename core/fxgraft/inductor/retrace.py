"""The pre_grad stage: shows Dynamo's graph to the passes as ATen ops, with autograd to come."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule

from fxgraft.host.context import Site
from fxgraft.host.match_pattern import mark_subgraphs
from fxgraft.host.pipeline import Pipeline
from fxgraft.inductor.expansion import Expansion
from fxgraft.inductor.modes import MODE, Mode
from fxgraft.inductor.recording import fake_mode_of

SITE = Site("pre_grad", "forward")

# The bodies of these run as ordinary code. Others restrict theirs (flex attention's must be
# pointwise) or bring their own backward (an autograd.Function), and stay as they are.
_ORDINARY_BODIES = {"cond", "invoke_subgraph", "tag_activation_checkpoint", "while_loop", "wrap"}


def run_pre_grad(pipeline: Pipeline, gm: GraphModule) -> None:
    """Run the stage on ``gm`` and its bodies. A graph that no pass changed is left untouched."""
    steps = pipeline.steps["pre_grad"]
    if not steps:
        return
    expansions: dict[GraphModule, Expansion] = {}
    with _dynamos_fake_mode(gm):
        try:
            _expand(gm, Mode.current(), expansions, {})
        except Exception as error:
            reason = f"the graph cannot be retraced for the pre_grad stage: {error}"
            for plugin in dict.fromkeys(step.group for step in steps):
                pipeline.host.remark(plugin, "declined", reason.partition("\n")[0], SITE)
            return
        mark_subgraphs(gm)
        for module, expansion in expansions.items():
            _run(pipeline, module, expansion)


def _expand(
    gm: GraphModule,
    mode: Mode,
    expansions: dict[GraphModule, Expansion],
    recordings: dict[Hashable, Any],
) -> None:
    """Add ``gm`` to ``expansions``, after its bodies."""
    expansion = Expansion(gm.graph, mode, recordings)
    for node in expansion.graph.nodes:
        if isinstance(node.target, HigherOrderOperator) and node.target.name() in _ORDINARY_BODIES:
            for source in node.all_input_nodes:
                body = source.op == "get_attr" and operator.attrgetter(str(source.target))(gm)
                if isinstance(body, GraphModule) and body not in expansions:
                    _expand(body, node.meta[MODE], expansions, recordings)
    expansions[gm] = expansion


def _run(pipeline: Pipeline, gm: GraphModule, expansion: Expansion) -> None:
    graph = expansion.original
    try:
        gm.graph = expansion.graph
        if pipeline.run(SITE, gm):
            expansion.collapse(gm.graph)
            graph = gm.graph
    finally:
        gm.graph = graph


@contextlib.contextmanager
def _dynamos_fake_mode(gm: GraphModule) -> Iterator[None]:
    """Dynamo gives the backend a fresh fake mode, but its values belong to the one before."""
    context = torch._guards.TracingContext.try_get()
    if context is None:
        yield
        return
    backends = context.fake_mode
    context.fake_mode = fake_mode_of(node.meta.get("example_value") for node in gm.graph.nodes)
    try:
        yield
    finally:
        context.fake_mode = backends

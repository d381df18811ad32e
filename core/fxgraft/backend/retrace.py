"""The pre_grad stage: shows Dynamo's graph to the passes as ATen ops, with autograd to come."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule

from fxgraft.backend.expansion import Expansion
from fxgraft.graph.fakes import fake_mode_of
from fxgraft.graph.modes import MODE, Mode
from fxgraft.graph.subgraphs import mark_subgraphs
from fxgraft.host.instruments import Site
from fxgraft.host.pipeline import Pipeline

SITE = Site("pre_grad", "forward")

# The bodies of these run as ordinary code. Others restrict theirs (flex attention's must be
# pointwise) or bring their own backward (an autograd.Function), and stay as they are.
_ORDINARY_BODIES = {"cond", "invoke_subgraph", "tag_activation_checkpoint", "while_loop", "wrap"}


def run_pre_grad(
    pipeline: Pipeline, gm: GraphModule, finish: Callable[[GraphModule], None] | None = None
) -> bool:
    """Run the stage on ``gm`` and its bodies. A graph that no pass changed is left untouched.

    If ``gm`` itself has changed, ``finish`` sees it while it is still in ATen ops.
    """
    steps = pipeline.steps["pre_grad"]
    if not steps:
        return False
    expansions: dict[GraphModule, Expansion] = {}
    with dynamos_fake_mode(gm):
        try:
            _expand(gm, Mode.current(), expansions, {})
        except Exception as error:
            reason = f"the graph cannot be retraced for the pre_grad stage: {error}"
            for plugin in dict.fromkeys(step.group for step in steps):
                pipeline.host.remark(plugin, "declined", reason.partition("\n")[0], SITE)
            return False
        mark_subgraphs(gm)
        changed = [
            _run(pipeline, module, expansion, finish if module is gm else None)
            for module, expansion in expansions.items()
        ]
    if any(changed):
        _declare_tensors(gm)
    return any(changed)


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


def _run(
    pipeline: Pipeline,
    gm: GraphModule,
    expansion: Expansion,
    finish: Callable[[GraphModule], None] | None,
) -> bool:
    graph = expansion.original
    try:
        gm.graph = expansion.graph
        if pipeline.run(SITE, gm):
            if finish:
                finish(gm)
            expansion.collapse(gm.graph)
            graph = gm.graph
            # This refers weakly to the real input, which ``swap_tensors`` would then refuse.
            # Dynamo removes it only from the graph that it made.
            for node in graph.find_nodes(op="placeholder"):
                node.meta.pop("grapharg", None)
    finally:
        gm.graph = graph
    return graph is not expansion.original


def _declare_tensors(gm: GraphModule) -> None:
    """Let AOTAutograd take the tensors that passes have put on the modules.

    Those of the root become buffers, which it passes as inputs, so their values are in no cache
    entry. A body can read only its operands and constants, so there they become constants.
    """
    for node in gm.graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        if torch.is_tensor(vars(owner := gm.get_submodule(path)).get(name)):
            owner.register_buffer(name, vars(owner).pop(name))
    context = torch._guards.TracingContext.try_get()
    for body in gm.modules():
        if isinstance(body, GraphModule) and body is not gm:
            for node in body.graph.find_nodes(op="get_attr"):
                if torch.is_tensor(tensor := operator.attrgetter(node.target)(body)):
                    body._buffers.pop(node.target, None)
                    vars(body)[node.target] = tensor
                    if context is not None and context.fake_mode is not None:
                        context.fake_mode.allow_non_fake_inputs = True
    sources = getattr(gm, "_param_name_to_source", {})
    every = {"remove_duplicate": False}
    for name, _ in (*gm.named_parameters(**every), *gm.named_buffers(**every)):  # type: ignore[arg-type]
        sources.setdefault(name, ConstantSource(name))


@contextlib.contextmanager
def dynamos_fake_mode(gm: GraphModule) -> Iterator[None]:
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

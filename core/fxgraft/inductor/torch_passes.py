"""Runs a pass that was written for Inductor as a pass of a plugin."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from fxgraft.answers import Pass, Refuse
from fxgraft.context import Context
from fxgraft.graph.fakes import fake_mode_of

_BASES = {"CustomGraphPass", "CustomGraphModulePass", "PatternMatcherPass"}
_REGION = "mutation_region_id"
"""torch's matcher notes this on every node that it looks at. That is no change to the graph."""


def _torch_bases(item: Any) -> set[str]:
    """By name, so that a compile with no such pass imports none of them."""
    return {base.__name__ for base in type(item).__mro__ if base.__module__.startswith("torch.")}


def is_torch_pass(item: Any) -> bool:
    return not _BASES.isdisjoint(_torch_bases(item))


def as_pass(name: str, item: Any) -> Pass:
    bases = _torch_bases(item)

    def call(gm: GraphModule, ctx: Context) -> object:
        if "CustomGraphModulePass" in bases:
            return item(gm)
        if "CustomInferenceAwareGraphPass" in bases:
            return item(gm.graph, is_inference=ctx.phase == "inference")
        return item(gm.graph) if callable(item) else item.apply(gm.graph)

    def run(gm: GraphModule, ctx: Context) -> Refuse | None:
        from torch._inductor.virtualized import V

        unmarked = not any(_REGION in node.meta for node in gm.graph.nodes)
        with V.set_fake_mode(fake_mode_of(node.meta.get("val") for node in gm.graph.nodes)):
            count = call(gm, ctx)
        for node in gm.graph.nodes if unmarked else ():
            node.meta.pop(_REGION, None)
        if not callable(item) and not count:
            return Refuse("none of its patterns matched")
        return None

    return Pass(name, run)

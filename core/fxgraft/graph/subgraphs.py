"""Tells the body of a higher-order op from a whole graph. A stage runs on both."""

from __future__ import annotations

from torch.fx import GraphModule

_SUBGRAPH = "fxgraft_subgraph"


def graph_modules(gm: GraphModule) -> list[GraphModule]:
    """``gm`` and its bodies at any depth, each before those that it holds."""
    return [module for module in gm.modules() if isinstance(module, GraphModule)]


def mark_subgraphs(gm: GraphModule) -> None:
    for module in graph_modules(gm):
        module.meta[_SUBGRAPH] = module is not gm


def is_subgraph(gm: GraphModule) -> bool:
    return bool(gm.meta.get(_SUBGRAPH))

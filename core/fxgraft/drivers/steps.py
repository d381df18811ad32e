"""What the drivers share as steps of the pipeline."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import GraphModule

from fxgraft.host.host import Host, Step
from fxgraft.host.instruments import Site

_SUBGRAPH = "fxgraft_subgraph"


def driver(
    host: Host, hook: str, stage: str, run: Callable[[Host, Site, GraphModule], bool]
) -> Step:
    """It is named after its hook. The name of the built-in that answers it orders it too."""
    builtins = (plugin.name for plugin in host.implementers(hook) if plugin.builtin)
    group = next(builtins, "fxgraft")
    return Step(name=hook, origin="fxgraft", builtin=True, group=group, stage=stage, run=run)


def mark_subgraphs(gm: GraphModule) -> None:
    """A stage runs on the bodies of higher-order ops too, and a driver must tell them apart."""
    for module in gm.modules():
        if isinstance(module, GraphModule):
            module.meta[_SUBGRAPH] = module is not gm


def is_subgraph(gm: GraphModule) -> bool:
    return bool(gm.meta.get(_SUBGRAPH))

"""What the drivers share as steps of the pipeline."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import GraphModule

from fxgraft.host.host import Host, Step
from fxgraft.host.instruments import Site


def driver(
    host: Host, hook: str, stage: str, run: Callable[[Host, Site, GraphModule], bool]
) -> Step:
    """It is named after its hook. The name of the built-in that answers it orders it too."""
    builtins = (plugin.name for plugin in host.implementers(hook) if plugin.builtin)
    group = next(builtins, "fxgraft")
    return Step(name=hook, origin="fxgraft", builtin=True, group=group, stage=stage, run=run)

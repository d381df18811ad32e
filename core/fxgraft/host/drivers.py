"""The steps in which the host itself asks a hook, present when some plugin implements it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import GraphModule

from fxgraft.answers import Stage
from fxgraft.host.context import Site
from fxgraft.host.host import Host
from fxgraft.host.rematerialize import drive_rematerialize


@dataclass(frozen=True)
class Driver:
    name: str
    stage: Stage
    run: Callable[[Host, Site, GraphModule], bool]
    """Returns whether it changed the graph. It contains the failures of those whom it asks."""
    builtin: str
    """The built-in that implements the hook, whose name orders this step too."""
    after: tuple[str, ...] = ()


def drivers(host: Host) -> Iterator[Driver]:
    if host.implementations("rematerialize"):
        yield Driver("rematerialize", "joint", drive_rematerialize, "remat", after=("chunking",))

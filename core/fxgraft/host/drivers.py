"""The steps in which the host itself asks a hook, present when some plugin implements it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import GraphModule

from fxgraft.answers import Stage
from fxgraft.host.context import Site
from fxgraft.host.host import Host
from fxgraft.host.match_pattern import PatternDriver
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
    if host.implementations("match_pattern") or host.options.require_patterns:
        patterns = PatternDriver(host)
        if patterns.needs_pre_grad:
            yield Driver("match_pattern", "pre_grad", patterns.run, "patterns")
        yield Driver("match_pattern", "post_grad", patterns.run, "patterns")

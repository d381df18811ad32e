"""The ``Region`` that a plugin answers ``detect_regions`` with."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from fxgraft.errors import PluginError


class RegionError(PluginError):
    """Regions are malformed, overlap, or cannot each run as one step."""


@dataclass(frozen=True)
class Region:
    """Nodes that will become one kernel. A cost left as None is estimated by whoever asked."""

    nodes: Sequence[Node]
    bytes: int | None = None
    """What it reads and writes at its boundary."""
    seconds: float | None = None

    def __post_init__(self) -> None:
        try:
            nodes = tuple(self.nodes)
        except TypeError:
            nodes = ()
        if not nodes or not all(isinstance(node, Node) for node in nodes):
            raise RegionError(f"a Region takes one or more graph nodes, not {self.nodes!r}")
        object.__setattr__(self, "nodes", nodes)
        for name in ("bytes", "seconds"):
            cost = getattr(self, name)
            is_valid = isinstance(cost, numbers.Real) and 0 <= float(cost) < math.inf
            if cost is not None and not is_valid:
                raise RegionError(f"a Region's {name} must be a plain number >= 0, not {cost!r}")

"""Fusion regions: the answer to ``detect_regions``, and the tools to schedule with one."""

from fxgraft.regions.collapsing import carry_over, collapse, expand
from fxgraft.regions.contraction import contract
from fxgraft.regions.region import Region, RegionError
from fxgraft.regions.traffic import Traffic, traffic

__all__ = [
    "Region",
    "RegionError",
    "Traffic",
    "carry_over",
    "collapse",
    "contract",
    "expand",
    "traffic",
]

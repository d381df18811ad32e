"""Hides communication behind compute: collectives start early and are waited for late."""

from __future__ import annotations

from torch.fx import GraphModule

import fxgraft
from fxgraft.regions import Region
from fxgraft_overlap.costs import CostModel
from fxgraft_overlap.detection import find_regions
from fxgraft_overlap.options import Options
from fxgraft_overlap.rewrite import overlap

__all__: list[str] = []


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def graph_passes() -> list[fxgraft.Pass]:
    return [fxgraft.Pass("overlap", overlap, stage="schedule", before=("pin_plan",))]


@fxgraft.hookimpl
def detect_regions(gm: GraphModule, ctx: fxgraft.Context) -> list[Region]:
    return find_regions(gm, CostModel(ctx.options))

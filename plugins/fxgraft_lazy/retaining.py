"""A plugin for the compile of a record, whose backward must allow ``retain_graph`` as eager does.

A backward refuses that if it may overwrite what the forward saved. Turning torch's
``donated_buffer`` off is no help, since the backward reads that setting again when it runs.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

import fxgraft

fxgraft_name = "lazy_record"


@fxgraft.hookimpl
def graph_passes() -> list[fxgraft.Pass]:
    return [fxgraft.Pass("donate_nothing", _donate_nothing, stage="post_grad")]


def _donate_nothing(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    context = torch._guards.TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []
    return False

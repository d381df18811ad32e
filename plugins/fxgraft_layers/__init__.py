"""The optional ``layers`` built-in: has each distinct layer of a model compiled once.

It only proposes the cuts. The host checks them, and finds which of the pieces are alike.
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

import fxgraft
from fxgraft_layers import obstacles
from fxgraft_layers.repeats import layer_starts

__all__: list[str] = []


@fxgraft.hookimpl
def propose_cuts(gm: GraphModule, ctx: fxgraft.Context) -> list[Node] | fxgraft.Refuse | None:
    if not (cuts := layer_starts(gm.graph)):
        return None
    if reason := obstacles.of_graph(gm, ctx):
        return fxgraft.Refuse(f"the graph is not cut, since {reason}")
    split = obstacles.splitting_a_loss(gm.graph, cuts) if ctx.is_answered("propagate_chunk") else {}
    if split:
        message = f"{len(split)} cuts are left out, since each would part logits from their loss"
        ctx.remark("declined", message, next(iter(split.values())))
    return [cut for cut in cuts if cut not in split] or None

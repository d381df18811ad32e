"""The pass: plans each large matmul that ends in a loss, carries out the plans, and reports."""

from __future__ import annotations

from torch.fx import GraphModule, Node

import fxgraft
from fxgraft.graph import BadGraph, is_tensor, shape, value
from fxgraft_chunking import advice, remarks
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit.loops import write_loops
from fxgraft_chunking.emit.splice import Splicer
from fxgraft_chunking.plan.planner import Plan, Planner
from fxgraft_chunking.plan.seeds import (
    candidates,
    ends_in_loss,
    is_never_reduced,
    returned_bytes,
    softmax_ends_in_loss,
)
from fxgraft_chunking.plan.sizing import is_large


def chunk_losses(gm: GraphModule, ctx: fxgraft.Context) -> bool | fxgraft.Refuse:
    is_joint = ctx.phase == "joint"
    large = [node for node in candidates(gm.graph) if is_large(node, ctx.options)]
    seeds = [seed for seed in large if ends_in_loss(seed, is_whole_step=not is_joint)]
    returned = {seed: returned_bytes(seed) for seed in large}
    if is_joint:
        _report_split_losses(gm, ctx, returned)
    if not seeds:
        return False

    planner, splicer = Planner(gm.graph, ctx, ctx.options), Splicer(gm.graph)
    plans: list[Plan] = []
    refusals: list[Declined] = []
    for seed in seeds:
        if not seed.users:  # an earlier loop took it in, as a student's takes its teacher's
            continue
        try:
            plan = planner.plan(seed)
            calls = write_loops(plan)
        except Declined as declined:
            declined.node = declined.node or seed
            refusals.append(declined)
        except BadGraph as error:
            refusals.append(Declined(str(error), seed))
        else:
            splicer.splice(plan.excerpt, calls)
            plans.append(plan)
    if plans:
        try:
            splicer.finish()
        except BadGraph as error:
            return fxgraft.Refuse(f"{remarks.NOT_CHUNKED}: {error}")  # the host undoes the edits

    for plan in plans:
        for tangent in plan.deferral.zeros if plan.deferral else ():
            ctx.expect_zero_gradient(tangent)
        remarks.chunked(ctx, plan, returned[plan.seed])
    remarks.not_chunked(ctx, refusals)
    return bool(plans)


def _report_split_losses(gm: GraphModule, ctx: fxgraft.Context, returned: dict[Node, int]) -> None:
    """The matmul is here and the loss is not, or the other way round."""
    for seed, size in returned.items():
        if size and is_never_reduced(seed):
            remarks.no_loss(ctx, seed, size)
    if not advice.is_due(ctx):
        return  # as when the graph that these logits left has reported them
    for node in gm.graph.find_nodes(op="placeholder"):
        is_matrix = is_tensor(node) and value(node).is_floating_point() and len(shape(node)) > 1
        if is_matrix and is_large(node, ctx.options) and softmax_ends_in_loss(node):
            remarks.no_matmul(ctx, node)

"""The pass: plans each large matmul that ends in a loss, carries out the plans, and reports."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph import BadGraph, is_tensor, shape, timeline, value
from fxgraft.inductor.partitioner import activation_budget
from fxgraft_chunking import advice, remarks
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit.picks import list_masked_rows
from fxgraft_chunking.emit.slices import is_read_in_part, slice_before_matmul
from fxgraft_chunking.emit.splice import Splicer
from fxgraft_chunking.fitting import Fit, fit
from fxgraft_chunking.plan.planner import Planner
from fxgraft_chunking.plan.seeds import (
    candidates,
    ends_in_loss,
    is_never_reduced,
    returned_bytes,
    softmax_ends_in_loss,
)
from fxgraft_chunking.plan.sizing import is_large


def chunk_losses(gm: GraphModule, ctx: fxgraft.Context) -> bool | fxgraft.Refuse:
    graph, is_joint = gm.graph, ctx.phase == "joint"
    large = [node for node in candidates(graph) if is_large(node, ctx.options)]
    if not large:
        _report_split_losses(gm, ctx, {})
        return False
    is_edited = False
    for seed in large:
        if is_read_in_part(seed):
            before, sliced, is_edited = timeline(graph).peak(), slice_before_matmul(seed), True
            remarks.sliced(ctx, seed, sliced, before - timeline(graph).peak())
        else:
            is_edited |= ends_in_loss(seed, not is_joint) and list_masked_rows(seed)
    if is_edited:
        large = [node for node in candidates(graph) if is_large(node, ctx.options)]
    seeds = [seed for seed in large if ends_in_loss(seed, is_whole_step=not is_joint)]
    returned = {seed: returned_bytes(seed) for seed in large}
    _report_split_losses(gm, ctx, returned)
    if not seeds or ctx.is_planned:  # a plan takes one of the offers for each loss instead
        return is_edited

    before = timeline(graph).peak()
    planner, splicer = Planner(graph, ctx, ctx.options), Splicer(graph)
    fits: list[Fit] = []
    refusals: list[Declined] = []
    for seed in seeds:
        if not seed.users:  # an earlier loop took it in, as a student's takes its teacher's
            continue
        try:
            found = fit(seed, planner, ctx)
        except Declined as declined:
            declined.node = declined.node or seed
            refusals.append(declined)
        except BadGraph as error:
            refusals.append(Declined(str(error), seed))
        else:
            if is_joint and 0 < activation_budget(graph) < 1:
                _keep_results(found)
            splicer.splice(found.plan.excerpt, found.written.calls)
            fits.append(found)
    if fits:
        try:
            splicer.finish()
        except BadGraph as error:
            return fxgraft.Refuse(f"{remarks.NOT_CHUNKED}: {error}")  # the host undoes the edits
        report(gm, ctx, fits, before, returned)
    remarks.not_chunked(ctx, refusals)
    return is_edited or bool(fits)


def _keep_results(found: Fit) -> None:
    """The partitioner knows no cost for a loop, and would run it again to save a few bytes."""
    for call in found.written.loops:
        for node in (call, *call.users):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def report(
    gm: GraphModule,
    ctx: fxgraft.Context,
    fits: Sequence[Fit],
    before: int,
    returned: dict[Node, int],
) -> None:
    """The whole graph's saving is shared among the losses, in proportion to their own."""
    spared = {tangent.name for found in fits for tangent in found.spared}
    tangents = [node for node in gm.graph.find_nodes(op="placeholder") if node.name in spared]
    for tangent in tangents:
        ctx.expect_zero_gradient(tangent)
    total = before - timeline(gm.graph, spared=tangents).peak()
    weights = [max(1, found.saving) for found in fits]
    for found, weight in zip(fits, weights):
        remarks.chunked(ctx, found, total * weight // sum(weights), returned[found.plan.seed])


def _report_split_losses(gm: GraphModule, ctx: fxgraft.Context, returned: dict[Node, int]) -> None:
    """The matmul is here and the loss is not, or the other way round."""
    if ctx.phase != "joint":
        return
    for seed, size in returned.items():
        if size and is_never_reduced(seed):
            remarks.no_loss(ctx, seed, size)
    if not advice.is_due(ctx):
        return  # as when the graph that these logits left has reported them
    for node in gm.graph.find_nodes(op="placeholder"):
        is_matrix = is_tensor(node) and value(node).is_floating_point() and len(shape(node)) > 1
        if is_matrix and is_large(node, ctx.options) and softmax_ends_in_loss(node):
            remarks.no_matmul(ctx, node)

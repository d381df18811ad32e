"""Activation checkpointing for graphs that hold forward, loss and backward at once.

At the joint stage the tagged values are recomputed where the backward needs them. Inductor then
reorders the graph, so a post_grad pass puts the order back and a schedule pass pins it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import GraphModule

import fxgraft
from fxgraft_remat import cleanup, offers, order, policies, regions, replay_layouts, rng, segments
from fxgraft_remat.keep_draws import keep_draws
from fxgraft_remat.recompute import Recomputation

__all__: list[str] = []


@dataclass(frozen=True)
class Options:
    strict: bool = field(
        default=False,
        metadata={"help": "raise on disjoint backward regions, and on recomputed random ops"},
    )


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def autograd_settings() -> dict[str, bool]:
    # On CUDA torch would replay a recomputed draw from a private generator. Neither manual_seed nor
    # an outer checkpoint reaches that one, and every layer's starts from the same state.
    return {"graphsafe_rng_functionalization": False}


@fxgraft.hookimpl
def graph_passes() -> list[fxgraft.Pass]:
    return [
        fxgraft.Pass("remat_policy", policies.consult, "joint", before=("checkpoint_policy",)),
        # This pass wraps custom ops, which the rules behind an offer would then not know.
        fxgraft.Pass("remat_budget", keep_draws, stage="joint", after=("memory_offers",)),
        # A pattern puts its result where its last node stood, so the order must be right first.
        # Reordering for locality sinks the weight gradients, which is what this pass undoes.
        fxgraft.Pass(
            "remat_order",
            order.restore,
            stage="post_grad",
            before=("match_pattern",),
            after=("reorder_for_locality",),
        ),
        fxgraft.Pass("remat_layouts", replay_layouts.keep, stage="post_grad"),
        fxgraft.Pass("remat_pins", segments.pin, stage="schedule", after=("pin_plan",)),
    ]


@fxgraft.hookimpl
def memory_offers(gm: GraphModule, ctx: fxgraft.Context) -> list[fxgraft.Offer]:
    return offers.recomputations(gm, ctx)


@fxgraft.hookimpl
def rematerialize(gm: GraphModule, ctx: fxgraft.Context) -> GraphModule | None:
    graph = gm.graph
    if not any(map(policies.is_tagged, graph.nodes)):
        return None
    backward = regions.find(graph)
    if not backward:
        return None
    if ctx.options.strict:
        regions.require_one(backward)

    recomputed = policies.decide(graph, backward, ctx)
    rng.split_dropouts(graph, recomputed)
    recomputation = Recomputation(graph, recomputed)
    for region in backward:
        for backward_pass in regions.passes(region):
            recomputation.serve(backward_pass)
    rng.repeat(recomputation.copies)
    cleanup.remove_dead_code(graph, ctx)
    cleanup.raise_getitems(graph)
    recomputation.record_places(backward)
    recomputation.report(ctx, len(backward))
    return gm

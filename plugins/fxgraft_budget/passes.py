"""The two joint passes. The first edits the graph where it must, and the second tags it.

Recomputation is simulated exactly, but an offer only estimates what its edit will do. So after
edits, the graph that they left is planned again.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch.fx import GraphModule, Node

import fxgraft
from fxgraft.graph import is_backward, saved_share, set_saved_share
from fxgraft_budget import remarks, sizing
from fxgraft_budget.duplicates import merge_duplicates
from fxgraft_budget.pins import computes_only_scalars, has_convolutions
from fxgraft_budget.planning import Round
from fxgraft_budget.step import Run

_MOST_ROUNDS = 4


@dataclass
class Goal:
    """What the first pass hands to the second."""

    budget: int
    untouched: int
    """Inductor's peak."""
    bounds: sizing.Bounds
    edits: list[remarks.Edit] = field(default_factory=list)


_goals: WeakKeyDictionary[GraphModule, Goal] = WeakKeyDictionary()


def choose_edits(gm: GraphModule, ctx: fxgraft.Context) -> None:
    if computes_only_scalars(gm.graph):
        return
    # The gradients of two losses may share a value, which a tile needs apart for each.
    _merge(gm, ctx, (node for node in gm.graph.nodes if not is_backward(node)))
    share, margin = ctx.options.share, _margin(gm)
    for bounds in sizing.candidates(gm.graph) if share is None else [{}]:
        current = Round(gm, bounds, ctx)
        untouched = current.inductors_peak()
        budget = ctx.options.peak if share is None else int(_cautious(share) * untouched)
        run = current.best(int(budget / margin))
        if run.peak * margin <= budget:
            sizing.guard(gm.graph, bounds)
            break
    goal = _goals[gm] = Goal(budget, untouched, bounds)
    _edit(gm, current, run, goal)


def _margin(gm: GraphModule) -> float:
    """For the tensors that the model does not know, as the copies that change an image's layout."""
    return 1.05 if has_convolutions(gm.graph) else 1.02


def _cautious(share: float) -> float:
    """The estimate of Inductor's peak can be a few percent too high."""
    return share if share >= 1 else 0.95 * share


def choose_recomputation(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    if gm not in _goals:
        return False
    goal, margin = _goals[gm], _margin(gm)
    limit = int(goal.budget / margin)
    _merge(gm, ctx, gm.graph.nodes)
    for remaining in reversed(range(_MOST_ROUNDS)):
        current = Round(gm, goal.bounds, ctx)
        run = current.best(limit, may_edit=remaining > 0)
        if not run.choice.edits:
            break
        _edit(gm, current, run, goal)
    current.tag(run)
    if ctx.phase == "joint" and saved_share(gm.graph) < 1:
        set_saved_share(gm, 1.0)
        ctx.remark("declined", "activation_memory_budget is ignored, because budget.peak is set")
    remarks.planned(ctx, current, run, goal.budget, goal.untouched, goal.edits, margin)
    return True


def _merge(gm: GraphModule, ctx: fxgraft.Context, nodes: Iterable[Node]) -> None:
    if ctx.phase == "joint" and (merged := merge_duplicates(gm.graph, nodes)):
        ctx.remark("applied", f"merged {merged} nodes that repeat others")


def _edit(gm: GraphModule, current: Round, run: Run, goal: Goal) -> None:
    goal.edits += [(current.plugin_of(o), o.kind, o.seconds) for o in run.choice.edits]
    current.apply(run.choice.edits)
    if run.choice.edits:
        gm.graph.eliminate_dead_code()

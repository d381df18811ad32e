"""Offers a memory budget the recomputation of each node that can soundly run twice."""

from __future__ import annotations

from functools import partial

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph import Effect, effect_of, is_view, nbytes, seconds, tensors
from fxgraft_remat import policies
from fxgraft_remat.keep_draws import Repeater
from fxgraft_remat.obstacles import Obstacles

_SAVE = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
# Ranks whose shapes differ would not all repeat a collective, and a custom op has no known cost.
_RUN_ONCE = Effect.COMMUNICATES | Effect.WAITS | Effect.OPAQUE


def recomputations(gm: GraphModule, ctx: fxgraft.Context) -> list[fxgraft.Offer]:
    forward, backward = policies.halves(gm.graph, ctx.phase)
    if not backward:
        return []
    unsound, repeater = Obstacles(gm.graph, backward), Repeater(gm)

    def is_free(node: Node) -> bool:
        if not tensors(node) or (node.meta.get("recompute") in _SAVE and not is_view(node)):
            return False
        effect = effect_of(node)
        if effect & _RUN_ONCE or (Effect.RANDOM in effect and ctx.options.strict):
            return False
        return not (node in unsound.sources or unsound.of(node))

    return [
        fxgraft.Offer("recompute", [n], nbytes(n), seconds([n]), partial(repeater.tag, n))
        for n in filter(is_free, forward)
    ]

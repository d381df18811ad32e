"""Tags a draw so that torch's partitioner treats it rightly, which it does in two cases.

- Tagged to be recomputed, as in a checkpoint, it is replayed from the generator's state.
- Tagged to be saved, it is saved, except at a budget of exactly 0, where only inputs are.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.graph import Effect, arguments, effect_of, is_custom_op, learns_a_size, unpacked
from fxgraft.inductor import draws
from fxgraft.inductor.kernels import has_cpp_wrapper
from fxgraft_remat import custom_draws, replay
from fxgraft_remat.rng import is_random

SAVE, REPLAY = CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE
# The ops with which Inductor draws all the seeds of a graph at once, whose last argument is the
# device. With each, the op for a single seed that it replaces.
_SEED_OPS = {
    "prims::inductor_seeds": "prims::inductor_seed",
    "prims::inductor_rand_eager_offsets": "prims::inductor_rand_eager_offset",
}
# With these marks, the partitioner turns the tag of a checkpoint's last op into "must save".
_CHECKPOINT_MARKS = ("ac_graph_id", "has_backward_hook")


def obstacle(node: Node, budget: float) -> str | None:
    """Why the draw that ``node`` may make cannot be replayed."""
    if not hasattr(node.target, "tags"):
        return "it runs inside a higher-order op"
    if draws.will_be_seeded(node) and budget > 0:
        return None  # its seed is saved, so nothing is replayed
    if has_cpp_wrapper():
        return "Inductor's C++ wrapper cannot restore the generator's state"
    if effect_of(node) & (Effect.WRITES | Effect.SIDE_EFFECT | Effect.UNKNOWN):
        return "it has a side effect"
    if learns_a_size(node):
        return "its size depends on data"
    if arguments(node).get("generator") is not None:
        return "it has a generator of its own"
    if is_custom_op(node.target):
        try:
            replay.describe(node)
        except replay.NotReplayable as reason:
            return str(reason)
    return None


def save(node: Node) -> None:
    for member in (node, *(user for user in node.users if unpacked(user) is node)):
        member.meta["recompute"] = SAVE


def repeat(node: Node, budget: float) -> None:
    if is_custom_op(node.target):
        node = custom_draws.wrap(node)
    node.meta["recompute"] = REPLAY
    if budget == 0:
        _forget(node, *_CHECKPOINT_MARKS)


def _forget(node: Node, *keys: str) -> None:
    for key in keys:
        node.meta.pop(key, None)


def tag_late_draws(gm: GraphModule, budget: float, annotations: dict[str, float]) -> None:
    """Tag the draws that Inductor makes after the last plugin: the seeds, or a fused attention."""
    draws.on_new_node(gm, partial(_tag_late_draw, budget, annotations))


def _tag_late_draw(budget: float, annotations: dict[str, float], node: Node) -> None:
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if not (is_tagged and is_random(node)):
        return
    name = _name(node)
    if name in _SEED_OPS:
        # torch 2.14 goes on to copy the first single seed's tags over ours.
        for other in node.graph.nodes:
            if _name(other) == _SEED_OPS[name]:
                _forget(other, "recompute", *_CHECKPOINT_MARKS)
        node.meta["recompute"] = SAVE if budget > 0 else REPLAY
        if budget == 0:
            # torch's replay finds the generator by a tensor argument or by this keyword.
            node.args, node.kwargs = node.args[:-1], {"device": node.args[-1]}
        if annotations:
            node.meta["custom"] = dict(annotations)
    elif name.startswith("aten::") and not draws.will_be_seeded(node):
        node.meta["recompute"] = SAVE if has_cpp_wrapper() else REPLAY


def _name(node: Node) -> str:
    op: Any = node.target
    return op.name().partition(".")[0] if hasattr(op, "tags") else ""

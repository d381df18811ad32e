"""Makes the backward see the forward's random draws, without keeping their results.

A draw that Inductor turns into a function of a seed is evaluated again from that seed. Any other
runs again from the generator state that the forward recorded, and the generator is then put back.
A custom op is treated alike, since it may draw without saying so.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import (
    Effect,
    arguments,
    effect_of,
    evaluate,
    inner_nodes,
    may_draw,
    nbytes,
    tensors,
)
from fxgraft.inductor import draws
from fxgraft_remat import places, replay

aten = torch.ops.aten
# About the size of the CPU generator's state. A smaller draw is cheaper to keep than to replay.
_STATE_BYTES = 5056


def is_random(node: Node) -> bool:
    return Effect.RANDOM in effect_of(node)


def forbid(node: Node) -> None:
    """Raise if ``node`` is known to draw."""
    for draw in filter(is_random, (*inner_nodes(node), node)):
        raise fxgraft.CompileError(
            f"remat: the random op {draw.target} is in a recomputed region, which remat.strict "
            "does not allow. Move it out of the checkpoint, save it by a selective-checkpoint "
            f"policy, or turn remat.strict off to replay its draw.{places.in_model(node)}"
        )


def obstacle(node: Node) -> str | None:
    """Why a draw that ``node`` may make cannot be repeated."""
    if any(map(may_draw, inner_nodes(node))):
        return "it may draw random numbers inside a subgraph"
    if not may_draw(node) or draws.will_be_seeded(node):
        return None
    try:
        replay.describe(node)
    except replay.NotReplayable as reason:
        return f"it may draw random numbers, and cannot be replayed because {reason}"
    return None


def is_shared(node: Node) -> bool:
    """Whether the backward reads this recomputed draw itself, rather than a copy."""
    if draws.will_be_seeded(node):
        return True  # until ``redraw``, since it has no seed yet
    return is_random(node) and nbytes(node) <= _STATE_BYTES


def split_dropouts(graph: Graph, recomputed: set[Node]) -> None:
    """Turn each recomputed CPU dropout into a draw of its mask and two products, which fuse.

    The op holds two temporaries as large as its input, and replaying it would exceed eager's peak.
    """
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, p, _ = arguments(node).values()
        if node not in recomputed or not is_random(node) or is_shared(node):
            continue
        if not (draws.masks_in_order(x.meta["val"]) and isinstance(p, float) and 0 < p < 1):
            continue
        with graph.inserting_before(node):
            blank = graph.call_function(aten.empty_like.default, (x,), {"dtype": torch.bool})
            mask = graph.call_function(aten.bernoulli.p, (blank, 1 - p))
            kept = graph.call_function(aten.mul.Tensor, (x, mask))
        for new in (blank, mask, kept):
            new.meta = {k: v for k, v in node.meta.items() if k != "eager_input_vals"}
            evaluate(new)
            recomputed.add(new)
        for user in list(node.users):
            if user.args[1] == 0:
                user.target, user.args = aten.mul.Tensor, (kept, 1 / (1 - p))
            else:
                user.target, user.args = aten.alias.default, (mask,)
        graph.erase_node(node)
        recomputed.remove(node)


def repeat(copies: Mapping[Node, Sequence[Node]]) -> None:
    """Make each copy of an op that may draw start from the state that its original met."""
    for node, its_copies in copies.items():
        if not may_draw(node):
            continue
        results, generators = len(tensors(node)), len(replay.generators(node))
        recorded = _wrap(node, replay.RECORD)
        with node.graph.inserting_before(recorded.next):
            states = [
                node.graph.call_function(
                    operator.getitem, (recorded, results + index), name=f"{node.name}_state"
                )
                for index in range(generators)
            ]
        for state in states:
            evaluate(state)
        for copy in its_copies:
            _wrap(copy, replay.REPLAY, states)


def _wrap(node: Node, wrapper: Any, *more: Any) -> Node:
    """Run ``node`` inside ``wrapper``, and return the node that gives the list of results."""
    call = replay.run_inside(node, wrapper, *replay.describe(node), *more)
    draws.keep_input_strides(call)
    return call


def redraw(graph: Graph) -> None:
    """Once Inductor has seeded the draws: evaluate each again in the segments that read it."""
    cast = torch.ops.prims.convert_element_type.default
    # From the end, so that the copy of a draw's cast is served like any other reader.
    for node in reversed(list(graph.nodes)):
        place = places.of(node)
        if place is None or place.role != "draw":
            continue
        if not (draws.is_seeded(node) or node.target is cast):
            continue
        readers: dict[int, list[tuple[places.Place, Node]]] = {}
        for user in node.users:
            if (at := places.of(user)) and at.segment > place.segment:
                readers.setdefault(at.segment, []).append((at, user))
        for group in readers.values():
            at = min(at for at, _ in group)
            with graph.inserting_before(min(user for _, user in group)):
                copy = graph.call_function(
                    node.target, node.args, node.kwargs, name=f"{node.name}_recomputed"
                )
            copy.meta = dict(node.meta)
            places.put(copy, at._replace(role="copy"))
            for _, user in group:
                user.replace_input_with(node, copy)

"""Makes the backward see the forward's random draws when ``activation_memory_budget`` is set.

Below a budget of 1, torch's partitioner recomputes random ops like any others, so the backward
draws anew. It treats a draw rightly in two cases, and this pass puts each draw into one of them:

- tagged to be recomputed, as in a checkpoint, it is replayed from the generator's state;
- tagged to be saved, it is saved, except at a budget of exactly 0, where only inputs are.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch._functorch import config
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph import (
    Effect,
    arguments,
    closure,
    effect_of,
    evaluate,
    inner_nodes,
    is_call,
    is_custom_op,
    is_tangent,
    is_tensor,
    learns_a_size,
    nbytes,
    saved_share,
    set_saved_share,
    tensors,
    unpacked,
)
from fxgraft.inductor import draws
from fxgraft.inductor.kernels import has_cpp_wrapper
from fxgraft_remat import custom_draws, operands, replay
from fxgraft_remat.order import is_product
from fxgraft_remat.rng import is_random

aten = torch.ops.aten
_SAVE, _REPLAY = CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE
# Too small to afford any activation, but not 0, so the partitioner still honours "must save".
_LEAST_BUDGET = 1e-9
# The ops with which Inductor draws all the seeds of a graph at once, whose last argument is the
# device. With each, the op for a single seed that it replaces.
_SEED_OPS = {
    "prims::inductor_seeds": "prims::inductor_seed",
    "prims::inductor_rand_eager_offsets": "prims::inductor_rand_eager_offset",
}
# With these marks, the partitioner turns the tag of a checkpoint's last op into "must save".
_CHECKPOINT_MARKS = ("ac_graph_id", "has_backward_hook")
# These draw the same numbers whatever their first argument holds, given its layout.
_READ_LAYOUT_ONLY = (
    aten.native_dropout.default,
    aten.bernoulli.p,
    aten.rand_like.default,
    aten.randn_like.default,
)
# The host's own ops only copy and mark, and chunking puts no random op into the loop of a loss.
_NEVER_DRAWS = ("fxgraft", "fxgraft_chunking")


def keep_draws(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    if ctx.phase != "joint":
        return False
    graph = gm.graph
    budget = saved_share(graph)
    recomputes_anything = (
        config.aggressive_recomputation or not config.ban_recompute_not_in_allowlist
    )
    if not (0 <= budget < 1 or recomputes_anything):
        return False
    found = [node for node in _read_by_backward(graph) if _may_draw(node)]
    if not found:
        return False

    for node in found:
        if node.target in _READ_LAYOUT_ONLY and len(node.all_input_nodes) == 1:
            _draw_on_blank(node)
    can_save_several = any(map(_is_optional_product, _read_by_backward(graph)))
    obstacles = {node: reason for node in found if (reason := _obstacle(node, budget))}
    if obstacles:
        budget = _make_room(budget, can_save_several, obstacles, ctx)
    counts = {"seeded": 0, "replayed": 0, "saved": 0}
    for node in found:
        if draws.will_be_seeded(node):
            counts["seeded"] += 1
        elif node in obstacles or _is_better_saved(node, budget, can_save_several):
            _save(node)
            counts["saved"] += 1
        else:
            _replay(node, budget)
            counts["replayed"] += 1
    annotations = set_saved_share(gm, budget)
    # Inductor makes the seeds after the last plugin has run, so they are tagged as they appear.
    gm._register_create_node_hook(partial(_tag_late_draw, budget, annotations))

    ctx.remark(
        "applied",
        f"at a memory budget of {budget:g}, the backward sees the forward's random draws: "
        f"{counts['seeded']} from their seeds, {counts['replayed']} replayed, "
        f"{counts['saved']} saved",
        found[0],
        budget=budget,
        seeded=counts["seeded"],
        replayed=counts["replayed"],
        saved=counts["saved"],
    )
    return True


class Repeater:
    """Tags nodes to be recomputed, such that a draw among them gives the same numbers again."""

    def __init__(self, gm: GraphModule) -> None:
        self._gm, self._has_draws = gm, False
        self._is_partitioned = any(map(is_tangent, gm.graph.find_nodes(op="placeholder")))

    def tag(self, node: Node) -> None:
        node.meta["recompute"] = _REPLAY
        if not self._is_partitioned:
            return
        operands.read_copies(node)
        if not _may_draw(node):
            return
        if not self._has_draws:
            self._has_draws = True
            self._gm._register_create_node_hook(partial(_tag_late_draw, 1.0, {}))
        _replay(node, 1.0)


def obstacle(node: Node) -> str | None:
    """Why the partitioner cannot repeat a draw that ``node`` may make."""
    if reason := _may_draw(node) and _obstacle(node, 1.0):
        return f"it may draw random numbers, and cannot be replayed because {reason}"
    return None


def _read_by_backward(graph: Graph) -> list[Node]:
    """The nodes that need no tangent and that the backward depends on: all it might recompute."""
    backward = closure(filter(is_tangent, graph.nodes), lambda node: filter(is_call, node.users))
    # A gradient may be made of forward values alone, so autograd's own mark counts too.
    marked = (n for n in graph.nodes if n.meta.get("partitioner_tag") == "is_backward")
    needed = closure((*backward, *marked), lambda n: n.all_input_nodes if is_call(n) else ())
    return [n for n in graph.nodes if n in needed and n not in backward and is_call(n)]


def _is_custom(target: Any) -> bool:
    return is_custom_op(target) and not target.is_view and target.namespace not in _NEVER_DRAWS


def _draws_itself(node: Node) -> bool:
    """A custom op counts, since it may draw without a tag that says so."""
    return (hasattr(node.target, "_schema") and is_random(node)) or _is_custom(node.target)


def _wraps_draw(node: Node) -> bool:
    """Whether this is a higher-order op that was handed an op which may draw."""
    return any(
        _is_custom(arg) or torch.Tag.nondeterministic_seeded in getattr(arg, "tags", ())
        for arg in node.args
    )


def _may_draw(node: Node) -> bool:
    if not (effect_of(node) and tensors(node)):
        return False
    members = (node, *inner_nodes(node))
    return any(_draws_itself(n) or _wraps_draw(n) for n in members)


def _obstacle(node: Node, budget: float) -> str | None:
    """Why the draw that ``node`` may make cannot be replayed."""
    if not _draws_itself(node):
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
    if _is_custom(node.target):
        try:
            replay.describe(node)
        except replay.NotReplayable as reason:
            return str(reason)
    return None


def _is_optional_product(node: Node) -> bool:
    """Whether this is a matmul of the forward that the partitioner may either save or recompute.

    In a graph with nothing of the kind to weigh, torch 2.13 makes each "must save" node an output
    of the forward as it stands, and crashes on one that has several results.
    """
    is_forward = node.meta.get("partitioner_tag") == "is_forward"
    return is_forward and is_product(node) and node.meta.get("recompute") is None


def _make_room(
    budget: float,
    can_save_several: bool,
    obstacles: dict[Node, str],
    ctx: fxgraft.Context,
) -> float:
    """Raise the budget until the partitioner can save the draws that cannot be replayed."""
    can_save = can_save_several or all(map(is_tensor, obstacles))
    raised = max(budget, _LEAST_BUDGET) if can_save else 1.0
    first, reason = next(iter(obstacles.items()))
    others = f" (and {len(obstacles) - 1} more)" if len(obstacles) > 1 else ""
    ignored = " The memory budget is ignored for this graph." if raised == 1 != budget else ""
    ctx.remark(
        "declined",
        f"saved {first.name}{others} whatever the memory budget: it may draw random numbers, and "
        f"cannot be replayed because {reason}.{ignored}",
        first,
    )
    return raised


def _draw_on_blank(node: Node) -> None:
    """Give the draw an empty tensor in place of its input, so that a replay keeps nothing alive."""
    (x,) = node.all_input_nodes

    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        new = node.graph.call_function(target, args, kwargs)
        new.meta = {k: v for k, v in node.meta.items() if k != "eager_input_vals"}
        evaluate(new)
        return new

    def layout(query: Any, numbers: Iterable[Any]) -> list[Any]:
        return [n if isinstance(n, int) else call(query, x, dim) for dim, n in enumerate(numbers)]

    value = x.meta["val"]
    with node.graph.inserting_before(node):
        shape = layout(aten.sym_size.int, value.shape)
        strides = layout(aten.sym_stride.int, value.stride())
        blank = call(
            aten.empty_strided.default, shape, strides, dtype=value.dtype, device=value.device
        )
    blank.meta["recompute"] = _REPLAY
    node.replace_input_with(x, blank)
    if node.target is aten.native_dropout.default:
        p = arguments(node)["p"]
        for result in [user for user in node.users if user.args[1] == 0]:
            with node.graph.inserting_before(result):
                kept = call(aten.mul.Tensor, x, call(operator.getitem, node, 1))
            result.target, result.args = aten.mul.Tensor, (kept, 0.0 if p == 1 else 1 / (1 - p))


def _is_better_saved(node: Node, budget: float, can_save_several: bool) -> bool:
    """Whether saving the results is likely to take less memory than replaying the op.

    A replay needs the op's inputs, of which the partitioner keeps about the budget's share. Saving
    keeps the share of the results that it would otherwise have dropped.
    """
    policy = node.meta.get("recompute")
    if budget == 0 or policy in (_REPLAY, CheckpointPolicy.PREFER_RECOMPUTE):
        return False
    if not (can_save_several or is_tensor(node)):
        return False
    computed = filter(is_call, node.all_input_nodes)
    inputs = sum(nbytes(n) for n in computed if n.target is not aten.empty_strided.default)
    return policy is _SAVE or (1 - budget) * nbytes(node) <= budget * inputs


def _save(node: Node) -> None:
    for member in (node, *(user for user in node.users if unpacked(user) is node)):
        member.meta["recompute"] = _SAVE


def _replay(node: Node, budget: float) -> None:
    if _is_custom(node.target):
        node = custom_draws.wrap(node)
    node.meta["recompute"] = _REPLAY
    if budget == 0:
        _forget(node, *_CHECKPOINT_MARKS)


def _forget(node: Node, *keys: str) -> None:
    for key in keys:
        node.meta.pop(key, None)


def _tag_late_draw(budget: float, annotations: dict[str, float], node: Node) -> None:
    """Tag a draw that Inductor's own rewrites make: the seeds, or a fused attention."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()) or not is_random(
        node
    ):
        return
    name = _name(node)
    if name in _SEED_OPS:
        # torch 2.14 goes on to copy the first single seed's tags over ours.
        for other in node.graph.nodes:
            if _name(other) == _SEED_OPS[name]:
                _forget(other, "recompute", *_CHECKPOINT_MARKS)
        node.meta["recompute"] = _SAVE if budget > 0 else _REPLAY
        if budget == 0:
            # torch's replay finds the generator by a tensor argument or by this keyword.
            node.args, node.kwargs = node.args[:-1], {"device": node.args[-1]}
        if annotations:
            node.meta["custom"] = dict(annotations)
    elif name.startswith("aten::") and not draws.will_be_seeded(node):
        node.meta["recompute"] = _SAVE if has_cpp_wrapper() else _REPLAY


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "_schema", None), "name", "")

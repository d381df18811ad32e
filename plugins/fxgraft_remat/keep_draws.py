"""Makes the backward see the forward's random draws when ``activation_memory_budget`` is set.

Below a budget of 1, torch's partitioner recomputes random ops like any others, so the backward
draws anew. This pass decides for each draw whether it is saved or replayed, and ``draw_tags`` tells
the partitioner.
"""

from __future__ import annotations

from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph import (
    closure,
    is_call,
    is_custom_op,
    is_tangent,
    is_tensor,
    may_draw,
    nbytes,
    tensors,
)
from fxgraft.inductor import draws
from fxgraft.inductor.partitioner import activation_budget, set_activation_budget
from fxgraft_remat import draw_tags, operands
from fxgraft_remat.blank_draws import draw_on_blank, is_blank
from fxgraft_remat.draw_tags import REPLAY, SAVE
from fxgraft_remat.order import is_product

# Too small to afford any activation, but not 0, so the partitioner still honours "must save".
_LEAST_BUDGET = 1e-9


def keep_draws(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    if ctx.phase != "joint":
        return False
    graph = gm.graph
    budget = activation_budget(graph)
    if not (0 <= budget < 1 or draws.recomputes_anything()):
        return False
    found = [node for node in _read_by_backward(graph) if tensors(node) and may_draw(node)]
    if not found:
        return False

    for node in found:
        draw_on_blank(node)
    if any(is_custom_op(node.target) for node in found):
        budget = max(budget, _LEAST_BUDGET)  # its replay needs the generators' states saved
    can_save_several = any(map(_is_optional_product, _read_by_backward(graph)))
    obstacles = {node: reason for node in found if (reason := draw_tags.obstacle(node, budget))}
    if obstacles:
        budget = _make_room(budget, can_save_several, obstacles, ctx)
    counts = {"seeded": 0, "replayed": 0, "saved": 0}
    for node in found:
        if draws.will_be_seeded(node):
            counts["seeded"] += 1
        elif node in obstacles or _is_better_saved(node, budget, can_save_several):
            draw_tags.save(node)
            counts["saved"] += 1
        else:
            draw_tags.repeat(node, budget)
            counts["replayed"] += 1
    draw_tags.tag_late_draws(gm, budget, set_activation_budget(gm, budget))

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
        node.meta["recompute"] = REPLAY
        if not self._is_partitioned:
            return
        operands.read_copies(node)
        if not (tensors(node) and may_draw(node)):
            return
        if not self._has_draws:
            self._has_draws = True
            draw_tags.tag_late_draws(self._gm, 1.0, {})
        draw_tags.repeat(node, 1.0)


def obstacle(node: Node) -> str | None:
    """Why the partitioner cannot repeat a draw that ``node`` may make."""
    if reason := tensors(node) and may_draw(node) and draw_tags.obstacle(node, 1.0):
        return f"it may draw random numbers, and cannot be replayed because {reason}"
    return None


def _read_by_backward(graph: Graph) -> list[Node]:
    """The nodes that need no tangent and that the backward depends on: all it might recompute."""
    backward = closure(filter(is_tangent, graph.nodes), lambda node: filter(is_call, node.users))
    # A gradient may be made of forward values alone, so autograd's own mark counts too.
    marked = (n for n in graph.nodes if n.meta.get("partitioner_tag") == "is_backward")
    needed = closure((*backward, *marked), lambda n: n.all_input_nodes if is_call(n) else ())
    return [n for n in graph.nodes if n in needed and n not in backward and is_call(n)]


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


def _is_better_saved(node: Node, budget: float, can_save_several: bool) -> bool:
    """Whether saving the results is likely to take less memory than replaying the op.

    A replay needs the op's inputs, of which the partitioner keeps about the budget's share. Saving
    keeps the share of the results that it would otherwise have dropped.
    """
    policy = node.meta.get("recompute")
    if budget == 0 or policy in (REPLAY, CheckpointPolicy.PREFER_RECOMPUTE):
        return False
    if not (can_save_several or is_tensor(node)):
        return False
    computed = filter(is_call, node.all_input_nodes)
    inputs = sum(nbytes(n) for n in computed if not is_blank(n))
    return policy is SAVE or (1 - budget) * nbytes(node) <= budget * inputs

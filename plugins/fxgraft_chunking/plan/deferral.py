"""The deferred-scale strategy: proves that the backward's loop can run in the forward.

If all that the second loop waits for is one scalar ``s``, and its results are ``s`` times what
they would be at ``s = 1``, then it can run early at ``s = 1`` and be multiplied later. The gradient
of returned logits is taken to be zero, which is ``s`` times zero; the backward checks that.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

import fxgraft
from fxgraft.graph import (
    closure,
    effect_of,
    guess_size,
    is_backward,
    is_tangent,
    is_tensor,
    numel,
    tensors,
    value,
)
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.plan.region import Region
from fxgraft_chunking.plan.schedule import Loop, phases
from fxgraft_chunking.rules.families import IMMOVABLE


@dataclass
class Deferral:
    factor: Node
    zeros: list[Node]
    """The tangents that are taken to be zero."""
    scaled: list[Node]
    """The nodes that carry the factor, in graph order."""
    merged: Loop
    """The one loop that runs: the forward's results, and then the backward's."""


def plan_deferral(region: Region, loops: list[Loop], ctx: fxgraft.Context) -> Deferral:
    """Raises Declined if the scale cannot be deferred."""
    if len(loops) != 2:
        raise Declined("the loss takes totals over all rows more than once")
    late, phase = loops[1].results, phases(region)
    needed = closure(late, lambda node: node.all_input_nodes if phase[node] else ())
    waiting = [node for node in phase if node in needed and phase[node]]
    zeros = [n for n in waiting if is_tangent(n) and numel(n) >= _wide_elements(region)]

    # Take the earliest scalar that will do. Then what follows it, such as a division by the number
    # of labels, is computed exactly as eager computes it.
    # In a whole step the forward's totals wait too, and the gradient need not be linear in those.
    for factor in waiting if ctx.phase == "joint" else filter(is_backward, waiting):
        is_scalar = is_tensor(factor) and numel(factor) == 1
        if is_scalar and value(factor).dtype.is_floating_point and factor not in region.members:
            early = phases(region, given={factor, *zeros})
            if not any(early[node] for node in late):
                break
    else:
        raise Declined("the gradient of the logits does not depend on one scalar alone")

    given = {factor, *zeros}
    needed = closure(late, lambda node: () if node in given else node.all_input_nodes)
    scales = dict.fromkeys([factor, *zeros], fxgraft.Scale(factor.name))
    for node in phase:
        if node not in needed or node in given:
            continue
        if effect_of(node) & IMMOVABLE and is_backward(node):
            raise Declined(f"{node.target} cannot move from the backward to the forward", node)
        if carried := {
            source: scales[source] for source in node.all_input_nodes if source in scales
        }:
            scales[node] = propagate(node, carried, ctx)
    if any(t.dtype == torch.float16 for node in scales for t in tensors(node)):
        raise Declined("fp16 gradients would underflow or overflow without their scale")
    forward = [node for node in loops[0].results if region.outside_users(node)]
    scaled = [node for node in scales if node not in given]
    return Deferral(factor, zeros, scaled, Loop(forward + late))


def _wide_elements(region: Region) -> int:
    """A tangent with this many elements is that of returned logits, not of per-row results."""
    return max(2 * guess_size(region.rows), min(map(numel, region.costly)))


def propagate(node: Node, scales: dict[Node, fxgraft.Scale], ctx: fxgraft.Context) -> fxgraft.Scale:
    while answer := ctx.ask("propagate_scale", quiet=True, node=node, scales=scales):
        if isinstance(answer.value, fxgraft.Refuse):
            raise Declined(answer.value.reason, node, by=answer.plugin)
        if answer.value in scales.values():
            return answer.value
        ctx.reject(answer, f"propagate_scale for {node.target}: no input carries that factor", node)
    raise Declined(
        f"{node.target} has no scale rule. A plugin can give it one by implementing "
        "propagate_scale",
        node,
    )

"""Lets torch's partitioner recompute a custom op, which may draw from any default generator.

torch's own replay restores one generator, yet an op on a GPU may draw on the CPU as well. So each
call gets a small tensor, its *slot*, which is saved for the backward. The first run with a slot
stores the state of every generator there, and each later run starts from those states.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.graph import evaluate, never_draws
from fxgraft.inductor import draws
from fxgraft_remat import replay


def wrap(node: Node) -> Node:
    """Run a custom op inside ``_DRAW``, and return that call."""
    if node.target is _DRAW:
        return node
    call = replay.describe(node)
    size = 1 + sum(replay.state_sizes(call.description))
    with node.graph.inserting_before(node):
        # The name keeps the slots of two calls from being merged as common subexpressions.
        slot = node.graph.call_function(_NEW_SLOT, (node.name, size))
    slot.meta = {key: node.meta[key] for key in node.meta.keys() & _PLACE}
    slot.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    evaluate(slot)
    wrapped = replay.run_inside(node, _DRAW, *call, slot)
    draws.keep_input_strides(wrapped)
    return wrapped


def _new_slot(name: str, size: int) -> Tensor:
    """Its first byte says whether the states follow."""
    return torch.zeros(size, dtype=torch.uint8, device="cpu")


def _draw(description: str, tensors: list[Tensor], sizes: list[int], slot: Tensor) -> list[Tensor]:
    if slot[0]:
        # A generator does not take a view for its state.
        states = [state.clone() for state in slot[1:].split(replay.state_sizes(description))]
        return replay.run_from(description, tensors, sizes, states)
    # The schema hides this write, since the partitioner recomputes no op that declares one.
    # Nothing else reads the slot, and the forward has ended before autograd saves it.
    slot[1:] = torch.cat(replay.current_states(description))
    slot[0] = 1
    return replay.run(description, tensors, sizes)


def _fake_draw(
    description: str, tensors: list[Tensor], sizes: list[int], slot: Tensor
) -> list[Tensor]:
    return replay.run(description, tensors, sizes)


_PLACE = {"partitioner_tag", "stack_trace", "custom"}
_LIBRARY = torch.library.Library("fxgraft_remat", "FRAGMENT")
_LIBRARY.define("new_slot(str name, int size) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
_LIBRARY.define(
    "draw(str description, Tensor[] tensors, SymInt[] sizes, Tensor slot) -> Tensor[]",
    tags=replay.TAGS,
)
for _name, _real, _fake in (("new_slot", _new_slot, _new_slot), ("draw", _draw, _fake_draw)):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxgraft_remat::{_name}", _fake, lib=_LIBRARY)
_NEW_SLOT = never_draws(torch.ops.fxgraft_remat.new_slot.default)
_DRAW = torch.ops.fxgraft_remat.draw.default

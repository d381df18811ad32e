"""A copy that lasts until the backward. Inductor drops a ``clone``, and reads its source."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node
from torch.fx.node import has_side_effect
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.graph import Editor, is_call, saved_share

__all__ = ["keep"]

_library = torch.library.Library("fxgraft", "FRAGMENT")
_library.define("keep(Tensor tensor) -> Tensor", tags=(torch.Tag.flexible_layout,))
_library.impl("keep", torch.clone, "CompositeExplicitAutograd")
# The partitioner would put off a pure op that only the backward needs, whatever its tags say.
_KEEP = has_side_effect(torch.ops.fxgraft.keep.default)


def keep(node: Node) -> Node:
    """In a joint graph: the copy of ``node`` that the forward makes. All who ask share one."""
    for user in node.users:
        if user.target is _KEEP:
            return user
    _register_lowering()
    graph, editor = node.graph, Editor(node.graph)
    with editor.before(node.next if is_call(node) else next(filter(is_call, graph.nodes)), node):
        kept = editor.call(_KEEP, node)
    kept.meta.pop("autograd_backward", None)
    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # At a share of 0 the partitioner saves only inputs, and fails on a node that it cannot repeat.
    kept.meta["partitioner_tag"] = "must_be_in_forward" if saved_share(graph) else "is_forward"
    return kept


@functools.cache
def _register_lowering() -> None:
    from torch._inductor.lowering import lowerings, register_lowering

    register_lowering(_KEEP, type_promotion_kind=None)(lowerings[torch.ops.aten.clone.default])

"""A buffer that the backward needs, and that is updated after it was read. It has no public report.

For ``out = w * count.clone(); count.add_(1)``, Inductor drops the clone and saves ``count`` itself.
Its partitioner also saves an input in place of what follows from it, and computes that again.
Either way the backward sees the update. So it does if the caller updates an input that was cloned.
"""

from __future__ import annotations

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph import (
    closure,
    flops,
    is_backward,
    is_call,
    is_tangent,
    is_tensor,
    nbytes,
    packet,
    saved_of,
    updated_inputs,
    views_of,
)
from fxgraft.inductor.copies import keep
from fxgraft_shields.copies import outputs_of, return_copies
from fxgraft_shields.in_place import aten, home, lineage, new_value
from fxgraft_shields.origins import Origins


def save_parts(graph: Graph, origins: Origins, ctx: fxgraft.Context) -> None:
    """Save the rows that were read. The partitioner takes a whole buffer to be free to save."""
    updated = updated_inputs(graph)
    inputs = graph.find_nodes(op="placeholder")
    exposed = [node for node in inputs if node in updated or _was_cloned(node, origins)]
    parts = [part for node in exposed for part in _parts_of(node)]
    tangents = filter(is_tangent, inputs) if parts else ()
    late = closure(tangents, lambda node: (user for user in node.users if is_call(user)))
    needed = closure(late, lambda node: node.all_input_nodes)
    for part in filter(needed.__contains__, dict.fromkeys(parts)):
        if packet(part) is aten.clone:
            kept = keep(part)
            part.replace_all_uses_with(kept, lambda user, kept=kept: user is not kept)  # type: ignore[misc]
        else:
            part.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        ctx.remark("applied", "saved a part of a buffer that may change before the backward", part)


def _parts_of(node: Node) -> list[Node]:
    """The smaller tensors that are made from ``node``, and are cheap enough to be made again."""
    views = views_of(node)
    users = (user for view in views for user in view.users if user not in views)
    return [
        user
        for user in users
        if is_tensor(user)
        and nbytes(user) < nbytes(node)
        and not (is_backward(user) or flops(user))
        and user.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE
    ]


def _was_cloned(node: Node, origins: Origins) -> bool:
    return node.name in origins.cloned and node.name not in origins.saved


def mend(graph: Graph, origins: Origins, ctx: fxgraft.Context) -> None:
    outputs, saved = outputs_of(graph), saved_of(graph)
    updated = updated_inputs(graph) if saved else {}
    for position in saved:
        node, memory = outputs[position], home(outputs[position])
        if memory.op != "placeholder" or memory.name in origins.written_late:
            continue
        if memory in updated:
            write = updated[memory]
            is_new = write is not None and not {write, new_value(write)}.isdisjoint(lineage(node))
            is_right = is_new and memory.name in origins.saved
        else:
            is_right = not _was_cloned(memory, origins)
        if not is_right:
            return_copies(graph, [position])
            message = "saved a copy of a buffer that may change before the backward"
            ctx.remark("applied", message, min(memory.users) if node is memory else node)

"""Keeps the layout of what a draw reads, once torch's partitioner has wrapped it for replay.

Inductor knows which layouts an op needs, but not through that wrapper, and so lays the inputs out
as it likes. A GPU's attention then refuses them, and a dropout may put its mask on other elements.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

import fxgraft
from fxgraft.graph import Editor, is_call, is_tensor, is_view, size_hint, unpacked, value
from fxgraft_remat.blank_draws import is_blank

_WRAPPERS = ("run_and_save_rng_state", "run_with_rng_state")


def keep(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    draws = [node for node in gm.graph.nodes if getattr(node.target, "__name__", "") in _WRAPPERS]
    reads = {_first_read(source, draw): None for draw in draws for source in draw.all_input_nodes}
    free = [(base, reader) for base, reader in reads if _has_free_layout(base)]
    if not free:
        return False
    editor, force = Editor(gm.graph), torch.ops.prims.inductor_force_stride_order.default
    for base, reader in free:
        with editor.before(reader):
            reader.replace_input_with(base, editor.call(force, base, value(base).stride()))
    ctx.remark("applied", f"kept the layout of {len(free)} inputs of replayed draws", draws[0])
    return True


def _first_read(source: Node, reader: Node) -> tuple[Node, Node]:
    """The tensor that ``source`` is a view of, and the node that reads it on the way here."""
    while is_view(source) and unpacked(source) is None:
        source, reader = source.all_input_nodes[0], source
    return source, reader


def _has_free_layout(node: Node) -> bool:
    """That of an input of the graph, of a blank, or of one of a kernel's results is fixed."""
    if not (is_call(node) and is_tensor(node)) or is_blank(node) or unpacked(node) is not None:
        return False
    return value(node).ndim > 1 and None not in map(size_hint, value(node).stride())

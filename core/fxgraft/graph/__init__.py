"""Analyses and editing of FX graphs, for any pass. docs/api.md describes each name.

Nothing here adds a shape guard, and nothing loads Inductor.
"""

from fxgraft.graph.aliasing import (
    aliased,
    is_view,
    owners,
    readers,
    reads_only_sizes,
    views_of,
    written,
)
from fxgraft.graph.boundary import (
    exposed_input,
    is_read_by_backward,
    is_weight,
    results_of,
    saved_of,
    updated_inputs,
)
from fxgraft.graph.calls import arguments, operands, packet
from fxgraft.graph.codec import decode, encode
from fxgraft.graph.collectives import awaited, collective_kind, group_size
from fxgraft.graph.costs import seconds
from fxgraft.graph.editor import Editor
from fxgraft.graph.effects import (
    Effect,
    effect_of,
    inner_nodes,
    is_custom_op,
    may_draw,
    never_draws,
)
from fxgraft.graph.facts import (
    flops,
    is_backward,
    is_call,
    is_pointwise,
    is_tangent,
    launches_kernel,
    learns_a_size,
)
from fxgraft.graph.fakes import BadGraph, evaluate
from fxgraft.graph.lifetimes import Allocation, Timeline, live_bytes
from fxgraft.graph.memory import peak_bytes, timeline
from fxgraft.graph.modes import Mode, mode_of
from fxgraft.graph.order import arrange, ordering_edges, restore_order
from fxgraft.graph.saving import save_as
from fxgraft.graph.sizes import guess_size, same_size, size_hint, size_key
from fxgraft.graph.source import source_of
from fxgraft.graph.traversal import closure, stable_order
from fxgraft.graph.values import is_tensor, nbytes, numel, shape, tensors, unpacked, value

__all__ = [
    "Allocation",
    "BadGraph",
    "Editor",
    "Effect",
    "Mode",
    "Timeline",
    "aliased",
    "arguments",
    "arrange",
    "awaited",
    "closure",
    "collective_kind",
    "decode",
    "effect_of",
    "encode",
    "evaluate",
    "exposed_input",
    "flops",
    "group_size",
    "guess_size",
    "inner_nodes",
    "is_backward",
    "is_call",
    "is_custom_op",
    "is_pointwise",
    "is_read_by_backward",
    "is_tangent",
    "is_tensor",
    "is_view",
    "is_weight",
    "launches_kernel",
    "learns_a_size",
    "live_bytes",
    "may_draw",
    "mode_of",
    "nbytes",
    "never_draws",
    "numel",
    "operands",
    "ordering_edges",
    "owners",
    "packet",
    "peak_bytes",
    "readers",
    "reads_only_sizes",
    "restore_order",
    "results_of",
    "same_size",
    "save_as",
    "saved_of",
    "seconds",
    "shape",
    "size_hint",
    "size_key",
    "source_of",
    "stable_order",
    "tensors",
    "timeline",
    "unpacked",
    "updated_inputs",
    "value",
    "views_of",
    "written",
]

"""Which nodes Inductor will fuse."""

from __future__ import annotations

import torch
from torch._ops import OpOverload
from torch.fx import Node

from fxgraft.graph import (
    Effect,
    arguments,
    collective_kind,
    effect_of,
    is_view,
    learns_a_size,
    tensors,
)
from fxgraft.graph.calls import invocation
from fxgraft.graph.values import is_scalar

__all__ = ["is_fusible"]

# These have lowerings and no FLOP formula, yet each lowering calls a library's matmul or conv.
_LIBRARY_NAMESPACES = ("mkldnn", "mkl", "onednn", "quantized", "_quantized")
_LIBRARY_SUFFIXES = ("_mm", "_mm_for_cpu", "_mm_v2")


def is_fusible(node: Node) -> bool:
    """Whether Inductor may generate the node's code into one kernel with its neighbours'."""
    from torch._inductor import config, lowering
    from torch.utils.flop_counter import flop_registry

    op = node.target
    if node.op != "call_function" or learns_a_size(node):
        return False
    if not isinstance(op, OpOverload):
        return op is invocation(node).target and (is_view(node) or is_scalar(node))
    if is_scalar(node):
        return True
    if op not in lowering.lowerings or op in lowering.fallbacks:
        return False
    if op.overloadpacket in flop_registry or collective_kind(node):
        return False
    if effect_of(node) & (Effect.COMMUNICATES | Effect.FENCE | Effect.UNKNOWN):
        return False
    if op.namespace in _LIBRARY_NAMESPACES or op._opname.endswith(_LIBRARY_SUFFIXES):
        return False
    if op is torch.ops.aten.cat.default:
        return len(arguments(node)["tensors"]) <= config.max_pointwise_cat_inputs
    # Inductor generates no code for complex or sparse tensors.
    values = [t for n in (node, *node.all_input_nodes) for t in tensors(n)]
    return is_view(node) or all(t.layout == torch.strided and not t.is_complex() for t in values)

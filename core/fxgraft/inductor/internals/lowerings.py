"""What Inductor has on record about the way in which it lowers an op."""

from __future__ import annotations

import functools

import torch
from torch._ops import OpOverload

# Inductor states neither of these where a caller could read it.
_LIBRARY_NAMESPACES = ("mkldnn", "mkl", "onednn", "quantized", "_quantized")
_SLOW_ON_A_CPU = ("exp", "log", "log1p", "log2", "log10", "sigmoid", "tanh")


def generates_code(op: OpOverload) -> bool:
    """Whether its lowering writes a kernel. That of a matmul or a convolution calls a library."""
    from torch._inductor import lowering
    from torch.utils.flop_counter import flop_registry

    if op not in lowering.lowerings or op in lowering.fallbacks:
        return False
    is_product = op.overloadpacket in flop_registry or "mm" in op._opname.split("_")
    return not (is_product or op.namespace in _LIBRARY_NAMESPACES)


@functools.cache
def lower_as_clone(op: OpOverload) -> None:
    from torch._inductor.lowering import lowerings, register_lowering

    register_lowering(op, type_promotion_kind=None)(lowerings[torch.ops.aten.clone.default])


def needs_stored_operands(op: OpOverload) -> bool:
    from torch._inductor import lowering

    return op in lowering.needs_realized_inputs


def is_slow_on_a_cpu(op: OpOverload) -> bool:
    """Whether Inductor would sooner store its result than compute it for a second reader."""
    return op._opname in _SLOW_ON_A_CPU

"""Builds Inductor IR for matrix products, for use in lowerings.

Inductor is loaded on the first call, so that a plugin can import this at no cost.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

__all__ = ["cat_in_place", "lower", "mm_plus_mm"]


def lower(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Inductor's own lowering of one op."""
    from torch._inductor.lowering import lowerings

    return lowerings[op](*args, **kwargs)


def cat_in_place(parts: Sequence[Any], dim: int) -> Any:
    """Concatenate by making each part's buffer a slice of the result, where its layout is free."""
    from torch._inductor import ir

    return ir.TensorBox(ir.ConcatKernel.create(parts, dim % len(parts[0].get_size())))


def mm_plus_mm(a: Any, b: Any, c: Any, d: Any) -> Any:
    """``a @ b + c @ d`` in one buffer. On a GPU the inner sizes must be equal."""
    from torch._inductor import ir
    from torch._inductor.kernel import mm_plus_mm as kernels
    from torch._inductor.select_algorithm import realize_inputs

    if a.get_device().type != "cpu":
        return kernels.tuned_mm_plus_mm(a, b, c, d)
    # mm into the buffer, then addmm_ onto it. Inductor's tuner would refuse unequal inner sizes.
    layout = ir.FlexibleLayout(a.get_device(), a.get_dtype(), [a.get_size()[0], b.get_size()[1]])
    return kernels.aten_mm_plus_mm.bind(realize_inputs(a, b, c, d), layout).output_node()

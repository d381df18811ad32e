"""Keeps Inductor's C++ backend from giving several rows the scratch space of one.

It fuses a row's reduction with what follows, and passes values between them in a buffer of one
row. If it also takes the rows a vector at a time, as for a transposed softmax, they overwrite each
other there.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any


@functools.cache
def refuse_shared_row_buffers() -> None:
    """For the whole process, since a backward compiles later. Only such kernels change."""
    from torch._inductor.codegen import cpp
    from torch._inductor.virtualized import V

    name, fused = "check_outer_fusion_loop_level_attr", cpp.OuterLoopFusedSchedulerNode
    if (can_fuse := getattr(fused, name, None)) is None:
        return

    def can_fuse_soundly(node: Any, kernels: Sequence[Any], depth: int) -> bool:
        outer = (loop for kernel in kernels for loop in kernel.loop_nest.loops[:depth])
        has_row_buffers = getattr(V.local_buffer_context, "local_buffers", None)
        if has_row_buffers and any(loop.steps != 1 for loop in outer):
            return False
        return can_fuse(node, kernels, depth)

    setattr(fused, name, can_fuse_soundly)

"""Keeps Inductor's C++ backend from giving several rows the scratch space of one.

It fuses a row's reduction with what follows, and passes values between them in a buffer of one
row. If it also takes the rows a vector at a time, as for a transposed softmax, they overwrite each
other there.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

_MARK = "fxgraft_rows_apart"


def keep_rows_apart(gm: GraphModule) -> None:
    """In the code that Inductor is about to generate for this graph. Only such kernels change."""
    gm.meta[_MARK] = True
    _watch_fusions()


@functools.cache
def _watch_fusions() -> None:
    from torch._inductor.codegen import cpp
    from torch._inductor.virtualized import V

    name, fused = "check_outer_fusion_loop_level_attr", cpp.OuterLoopFusedSchedulerNode
    if (can_fuse := getattr(fused, name, None)) is None:
        return

    def can_fuse_soundly(node: Any, kernels: Sequence[Any], depth: int) -> bool:
        outer = (loop for kernel in kernels for loop in kernel.loop_nest.loops[:depth])
        has_row_buffers = getattr(V.local_buffer_context, "local_buffers", None)
        is_ours = _MARK in vars(V.graph.module)["meta"]
        if has_row_buffers and is_ours and any(loop.steps != 1 for loop in outer):
            return False
        return can_fuse(node, kernels, depth)

    setattr(fused, name, can_fuse_soundly)

"""The operation that a fence becomes in Inductor's IR."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V


class Barrier(ir.ExternKernel):
    """It waits for some buffers, and generates no code. What must follow them waits for it.

    Waiting for those buffers themselves would keep Inductor from writing over them. On a CPU it
    also ends a run of generated kernels, whose operands are freed only at its end.
    """

    def __init__(self, after: Iterable[str], device: torch.device | None) -> None:
        super().__init__(None, ir.NoneLayout(device=device), [])
        self.name = V.graph.register_buffer(self)
        V.graph.additional_buffer_deps[V.graph.register_operation(self)].update(after)

    def has_side_effects(self) -> bool:
        return True

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        pass

"""Counts the memory that a loop takes beside its results, from the stages that will run it."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass

import torch

from fxgraft.graph import guess_size
from fxgraft_chunking.emit.builder import Builder


@dataclass(frozen=True)
class Scratch:
    fixed: int
    per_row: int
    """Of the buffers, and of the inputs and results that are copied for each chunk."""
    strip_rows: int
    per_strip_row: int
    """Of the kernel's temporaries on a CPU."""
    late: int
    """Of the results that are allocated only once the buffers are freed."""

    def bytes(self, chunk_rows: int) -> int:
        in_kernel = torch.sym_min(chunk_rows, self.strip_rows) * self.per_strip_row
        return self.fixed + torch.sym_max(0, chunk_rows * self.per_row + in_kernel - self.late)


def scratch_of(builder: Builder) -> Scratch:
    program, stages = builder.program, builder.stages()
    fixed, per_row, late = 0, stages.row_bytes(), 0
    if in_kernel := stages.matmul_bytes():
        per_row += builder.stages(stages.rows + 1).matmul_bytes() - in_kernel
    for index, step in enumerate(program.steps):
        if step.op == "block" and (program.live_rows or len(step.args) > 1):
            per_row += stages.width(index) * stages.examples[index].element_size()
    for result in program.results:
        sizes = result.full_shape(1, [guess_size(size) for size in builder.sizes])
        size = math.prod(sizes) * result.dtype.itemsize
        if result.join == "rows":
            # A residual has an eighth of the bytes of the fp32 product that it is made from.
            per_row += size * (bool(program.live_rows) + 8 * result.is_residual)
        elif result.is_residual:
            late += size
        elif result.step in stages.returned or result.dtype.itemsize == 2:
            fixed += size  # a partial result, or an Accumulator's second half
    if not stages.on_cpu:
        return Scratch(fixed, per_row, 0, 0, late)
    # Several feeds are each computed apart before any of them overwrites a head. A reduction
    # takes a second pass, and Inductor's C++ stores an exponential that both passes read.
    count = len(stages.feeds) * (len(stages.feeds) > 1)
    count += (2 if count else 1) * stages.reduces()
    strip = stages.strip_rows() or sys.maxsize
    return Scratch(fixed, per_row, strip, 4 * count * stages.widest(), late)

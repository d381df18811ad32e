"""Runs a loop's program on fake tensors, to find its faults while compiling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from fxgraft.inductor.nodes import guess_size
from fxgraft_chunking.runtime.program import Program, Step, resolve, run_step


class BadStep(Exception):
    def __init__(self, step: int, reason: str) -> None:
        super().__init__(reason)
        self.step = step


def try_on_fakes(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], rows: int
) -> None:
    """Raises BadStep unless a block of ``rows`` rows gives results of the declared shapes."""
    values: list[Any] = []
    with FakeTensorMode():
        for index, step in enumerate(program.steps):
            try:
                if step.is_input:
                    values.append(_example(step, tensors[step.args[0]], rows))
                else:
                    values.append(run_step(step, values, rows, sizes))
            except Exception as error:
                reason = str(error).partition("\n")[0]
                raise BadStep(index, f"{step.op} fails ({reason})") from error
    for result in program.results:
        found = list(values[result.step].shape)
        expected = [rows] * (result.join == "rows") + resolve(result.shape, None, rows, sizes)
        if found != expected:
            op = program.steps[result.step].op
            raise BadStep(result.step, f"{op} gives the shape {found}, not {expected}")


def _example(step: Step, tensor: Tensor, rows: int) -> Tensor:
    shape = [guess_size(size) for size in tensor.shape]
    if step.op == "block":
        shape[0] = rows
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)

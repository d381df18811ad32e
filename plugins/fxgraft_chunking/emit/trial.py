"""Runs a loop's program on fake tensors, so that a fault in it shows while compiling."""

from __future__ import annotations

from typing import Any

from fxgraft.graph import guess_size
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit.body import Body
from fxgraft_chunking.internals import FakeTensorMode
from fxgraft_chunking.runtime.program import run_step

_TRIAL_ROWS = (2, 3, 1)
"""A wrong size may equal one of these by chance, or broadcast with 1, but cannot fit all three."""


def try_on_fakes(body: Body) -> None:
    """Raises Declined if a step fails, or if a result has another shape than it declares."""
    with FakeTensorMode():
        for rows in _TRIAL_ROWS:
            if fault := _first_fault(body, rows):
                step, what = fault
                op = body.builder.program.steps[step].op
                reason = f"its loop cannot run on a chunk of {rows} rows: {op} {what}"
                raise Declined(reason, body.origins.get(step))


def _first_fault(body: Body, rows: int) -> tuple[int, str] | None:
    program, sizes = body.builder.program, [guess_size(size) for size in body.builder.sizes]
    values: list[Any] = []
    inputs = body.builder.example_inputs(rows)
    for index, step in enumerate(program.steps):
        if step.is_input:
            values.append(inputs[index])
            continue
        try:
            values.append(run_step(step, values, rows, sizes))
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            return index, f"fails ({first_line})"
    for result in program.results:
        found, expected = list(values[result.step].shape), result.full_shape(rows, sizes)
        if found != expected:
            return result.step, f"gives the shape {found}, not {expected}"
    return None

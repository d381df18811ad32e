"""Runs a loop's program over the rows, one chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fxgraft_chunking.runtime.joins import join
from fxgraft_chunking.runtime.matmuls import Matmul
from fxgraft_chunking.runtime.program import Program, Result, loads, run_step
from fxgraft_chunking.runtime.rounding import Accumulator, round_into
from fxgraft_chunking.runtime.stages import ALIGNMENT
from fxgraft_chunking.runtime.variants import Variant, variant_for

Chunk = slice | Tensor
"""A run of rows, or the indices of some."""

_FEWEST_SKIPPED = 1 / 32
"""Gathering the other rows costs more than skipping a smaller share saves."""
_GPU_TILE = 128


def allocate_results(
    program: Program, tensors: Sequence[Tensor], sizes: Sequence[int], rows: int
) -> list[Tensor]:
    device = tensors[next(s for s in program.steps if s.op == "block").args[0]].device
    return [
        torch.empty(result.full_shape(rows, sizes), dtype=result.dtype, device=device)
        for result in program.results
    ]


def run_loop(
    results: list[Tensor],
    text: str,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    rows: int,
    chunk_rows: int,
) -> None:
    if not results:
        return
    program = loads(text)
    live = _live_rows(program, tensors, rows)
    count, chunk_rows = rows if live is None else len(live), max(1, chunk_rows)
    # The program already has the casts of autocast and the ops of the backward.
    with torch.no_grad(), torch.autocast(results[0].device.type, enabled=False):
        for spec, result in zip(program.results, results):
            if not count or (live is not None and spec.join == "rows"):
                result.fill_(spec.fill)
        if not count:
            return
        variant = variant_for(text, _inputs(program, tensors, slice(0, 2)), sizes)
        runs = list(_runs(count, chunk_rows, 1 if variant.stages.on_cpu else row_step(chunk_rows)))
        run = _Run(program, variant, results, sizes, runs[0].stop)
        for part in runs:
            chunk = part if live is None else live[part]
            run.chunk(chunk, _inputs(program, tensors, chunk), is_first=part.start == 0)
        run.finish()


def _live_rows(program: Program, tensors: Sequence[Tensor], rows: int) -> Tensor | None:
    """The indices of the rows to run, or None for all."""
    if not program.live_rows:
        return None
    indices, count = (tensors[position] for position in program.live_rows)
    return indices[: int(count)] if rows - int(count) > rows * _FEWEST_SKIPPED else None


def row_step(chunk_rows: int) -> int:
    """On a GPU, chunks start at multiples of this. Inductor copies a block that is not aligned."""
    if chunk_rows >= 4 * _GPU_TILE:
        return _GPU_TILE
    return ALIGNMENT if chunk_rows >= ALIGNMENT else 1


def _runs(rows: int, most: int, step: int = 1) -> Iterator[slice]:
    """Runs of nearly equal size, the largest first. A last one of a few rows would be slow."""
    units = -(-rows // step)
    count = -(-units // (most // step))
    size, longer = divmod(units, count)
    for index in range(count):
        start = index * size + min(index, longer)
        yield slice(start * step, min(rows, (start + size + (index < longer)) * step))


def _take(tensor: Tensor, chunk: Chunk) -> Tensor:
    return tensor[chunk] if isinstance(chunk, slice) else tensor.index_select(0, chunk)


def _place(result: Tensor, chunk: Chunk) -> Tensor:
    """Where a chunk writes its rows of a result. Scattered rows are copied there afterwards."""
    if isinstance(chunk, slice):
        return result[chunk]
    return result.new_empty((len(chunk), *result.shape[1:]))


def _residuals(results: Sequence[tuple[Result, Tensor]]) -> dict[int, Tensor]:
    return {spec.step: result for spec, result in results if spec.is_residual}


def _inputs(program: Program, tensors: Sequence[Tensor], chunk: Chunk) -> dict[int, Tensor]:
    values = {}
    for index, step in enumerate(program.steps):
        if step.op == "whole":
            values[index] = tensors[step.args[0]]
        elif step.op == "block":
            table, *picks = (tensors[position] for position in step.args)
            if not len(table):  # a mask has left no row, and any value will do
                table = table.new_zeros((1, *table.shape[1:]))
            values[index] = _take(table, _take(picks[0], chunk) if picks else chunk).contiguous()
    return values


class _Run:
    """One call of the loop: its buffers, and the work on each chunk. See ``stages``."""

    def __init__(
        self,
        program: Program,
        variant: Variant,
        results: list[Tensor],
        sizes: Sequence[int],
        most_rows: int,
    ) -> None:
        self._steps, self._variant, self._sizes = program.steps, variant, sizes
        stages = self._stages = variant.stages
        self._results = list(zip(program.results, results))
        residuals = _residuals(self._results)
        self._accumulators = {
            spec.step: Accumulator(result, residuals.get(spec.step))
            for spec, result in self._results
            if spec.join == "sum" and spec.step in stages.tails and spec.dtype.itemsize == 2
        }
        self._buffers = {
            step: results[0].new_empty(
                (most_rows, stages.stride(step)), dtype=stages.examples[step].dtype
            )[:, : stages.width(step)]
            for step in stages.buffers
        }
        self._matmuls = {head: Matmul() for head in stages.heads}
        tails = (s for s in program.results if s.step in stages.tails and not s.is_residual)
        self._matmuls |= {spec.step: Matmul(spec.exact) for spec in tails}
        self._strip = stages.strip_rows() or most_rows

    def chunk(self, chunk: Chunk, values: dict[int, Tensor], is_first: bool) -> None:
        stages = self._stages
        rows = chunk.stop - chunk.start if isinstance(chunk, slice) else len(chunk)
        results = [
            (spec, _place(result, chunk) if spec.join == "rows" else result)
            for spec, result in self._results
        ]
        buffers = {step: buffer[:rows] for step, buffer in self._buffers.items()}
        buffers |= {spec.step: out for spec, out in results if spec.step in stages.in_place}
        for head in stages.heads:
            *bias, left, right = self._operands(head, values)
            values[head] = buffers[head]
            self._matmuls[head].write(buffers[head], left, right, *bias)

        self._run_kernel(results, values, buffers, is_first)
        residuals = _residuals(results)
        for spec, out in results:
            if spec.step in stages.tails and not spec.is_residual:
                self._run_tail(spec, out, residuals.get(spec.step), values, is_first)
            elif spec.step in stages.column_sums:
                join(spec.join, out, run_step(self._steps[spec.step], values, rows, ()), is_first)
        for (spec, result), (_, out) in zip(self._results, results):
            if isinstance(chunk, Tensor) and spec.join == "rows":
                result.index_copy_(0, chunk, out)

    def finish(self) -> None:
        self._buffers.clear()
        for accumulator in self._accumulators.values():
            accumulator.finish(self._stages.on_cpu)

    def _run_kernel(
        self,
        results: Sequence[tuple[Result, Tensor]],
        values: dict[int, Tensor],
        buffers: dict[int, Tensor],
        is_first: bool,
    ) -> None:
        stages = self._stages
        blocks = [values[step] for step in stages.blocks]
        blocks += [buffers[feed] for feed in stages.feeds if feed not in stages.overwrites]
        blocks += [out for spec, out in results if spec.step in stages.written]
        if not blocks:
            return
        fixed = [values[step] for step in stages.fixed]
        totals = [(spec, out) for spec, out in results if spec.step in stages.returned]
        for strip in _runs(len(blocks[0]), self._strip):
            partials = self._variant.run_kernel([block[strip] for block in blocks], fixed)
            for (spec, total), partial in zip(totals, partials):
                join(spec.join, total, partial, is_first and strip.start == 0)
        for feed in stages.feeds:
            values[feed] = buffers[stages.overwrites.get(feed, feed)].view(stages.shape_of(feed))

    def _run_tail(
        self,
        spec: Result,
        out: Tensor,
        residual: Tensor | None,
        values: dict[int, Tensor],
        is_first: bool,
    ) -> None:
        matmul, (left, right) = self._matmuls[spec.step], self._operands(spec.step, values)
        if spec.join == "rows" and residual is not None:
            product = torch.empty_like(out, dtype=torch.float32)
            matmul.write(product, left, right)
            round_into([product], out, residual, self._stages.on_cpu)
        elif spec.join == "rows":
            matmul.write(out, left, right)
        elif spec.step in self._accumulators:
            self._accumulators[spec.step].accumulate(matmul, left.T, right, is_first)
        else:
            matmul.accumulate(out, left.T, right, is_first)

    def _operands(self, step: int, values: dict[int, Tensor]) -> list[Tensor]:
        for read in self._steps[step].reads():
            if read not in values:  # a transposed weight
                self._operands(read, values)
                values[read] = run_step(self._steps[read], values, None, self._sizes)
        return [values[read] for read in self._steps[step].reads()]

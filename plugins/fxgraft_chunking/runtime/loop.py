"""Runs a loop's program over the rows, one chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fxgraft_chunking.runtime.matmuls import write_product
from fxgraft_chunking.runtime.program import Program, Result, loads, run_step
from fxgraft_chunking.runtime.variants import Variant, variant_for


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
    program = loads(text)
    # The program already has the casts of autocast and the ops of the backward.
    with torch.no_grad(), torch.autocast(results[0].device.type, enabled=False):
        chunks = list(_chunks(rows, max(1, chunk_rows)))
        first = _inputs(program, tensors, chunks[0])
        run = _Run(program, variant_for(text, first, sizes), results, sizes, chunks[0].stop)
        for chunk in chunks:
            run.chunk(chunk, first if chunk.start == 0 else _inputs(program, tensors, chunk))


def _chunks(rows: int, most: int) -> Iterator[slice]:
    """Chunks of nearly equal size, the largest first. A last one of a few rows would be slow."""
    count = -(-rows // most)
    size, longer = divmod(rows, count)
    for index in range(count):
        start = index * size + min(index, longer)
        yield slice(start, start + size + (index < longer))


def _inputs(program: Program, tensors: Sequence[Tensor], chunk: slice) -> dict[int, Tensor]:
    values = {}
    for index, step in enumerate(program.steps):
        if step.op == "whole":
            values[index] = tensors[step.args[0]]
        elif step.op == "block":
            table, *picks = (tensors[position] for position in step.args)
            block = table.index_select(0, picks[0][chunk]) if picks else table[chunk]
            values[index] = block.contiguous()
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
        self._program, self._variant, self._sizes = program, variant, sizes
        self._results = list(zip(program.results, results))
        stages = self._stages = variant.stages
        # Logits that are returned need no buffer: the matmul writes straight into the result.
        self._in_place = {
            spec.step: result
            for spec, result in self._results
            if spec.step in stages.heads and result.dtype == stages.examples[spec.step].dtype
        }
        own = [s for s in (*stages.heads, *stages.feeds) if s not in stages.overwrites]
        self._buffers = {
            step: results[0].new_empty(
                (most_rows, stages.width(step)), dtype=stages.examples[step].dtype
            )
            for step in own
            if step not in self._in_place
        }

    def chunk(self, chunk: slice, values: dict[int, Tensor]) -> None:
        stages, steps, rows = self._stages, self._program.steps, chunk.stop - chunk.start
        buffers = {step: buffer[:rows] for step, buffer in self._buffers.items()}
        buffers |= {step: result[chunk] for step, result in self._in_place.items()}
        for head in stages.heads:
            *bias, left, right = (self._operand(read, values) for read in steps[head].reads())
            values[head] = buffers[head].copy_(bias[0]) if bias else buffers[head]
            write_product(buffers[head], left, right, add=bool(bias))

        partials = self._run_kernel(chunk, values, buffers)
        for spec, result in self._results:
            if spec.step in stages.tails:
                left, right = (self._operand(read, values) for read in steps[spec.step].reads())
                out = result[chunk] if spec.join == "rows" else result
                add = spec.join != "rows" and chunk.start > 0
                left = left if spec.join == "rows" else left.T
                write_product(out, left, right, add=add, exact=spec.exact)
            elif spec.step in partials:
                _join(spec, result, partials[spec.step], is_first=chunk.start == 0)
            elif spec.step in stages.heads and self._in_place.get(spec.step) is not result:
                result[chunk] = values[spec.step]

    def _run_kernel(
        self, chunk: slice, values: dict[int, Tensor], buffers: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        stages = self._stages
        blocks = [values[step] for step in stages.blocks]
        blocks += [buffers[feed] for feed in stages.feeds if feed not in stages.overwrites]
        blocks += [
            result[chunk]
            for spec, result in self._results
            if spec.join == "rows" and spec.step in stages.written
        ]
        if not blocks:
            return {}
        fixed = [values[step] for step in stages.fixed]
        partials = self._variant.run_kernel(blocks, fixed)
        for feed in stages.feeds:
            values[feed] = buffers[stages.overwrites.get(feed, feed)].view(stages.shape_of(feed))
        return dict(zip(stages.returned, partials))

    def _operand(self, step: int, values: dict[int, Tensor]) -> Tensor:
        if step not in values:
            transpose = self._program.steps[step]
            self._operand(transpose.reads()[0], values)
            values[step] = run_step(transpose, values, None, self._sizes)
        return values[step]


def _join(spec: Result, total: Tensor, partial: Tensor, is_first: bool) -> None:
    if is_first:
        total.copy_(partial)
    elif spec.join == "sum":
        total.add_(partial)
    else:
        (torch.maximum if spec.join == "amax" else torch.minimum)(total, partial, out=total)

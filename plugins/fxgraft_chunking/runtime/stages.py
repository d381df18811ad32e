"""Splits a loop's program into matmuls, which write straight into buffers, and one fused kernel.

Compiled as a whole, the body would allocate the logits and a weight gradient for every chunk.
Instead the *heads* (matmuls of inputs) fill buffers that are reused. The kernel then writes the
*feeds* (the gradient of the logits), over those buffers where it can. Last, the *tails* (matmuls of
feeds, which are results) accumulate in place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxgraft_chunking.internals import FakeTensorMode, tree_leaves
from fxgraft_chunking.runtime.program import LEFT_TRANSPOSED, Instruction, Program, Ref, run_step

_HEADS = ("aten.mm.default", "aten.addmm.default")
_TAILS = ("aten.mm.default", LEFT_TRANSPOSED)
_MATMULS = {*_HEADS, *_TAILS, "aten.bmm.default"}
_STRIP_ELEMENTS, _FEWEST_STRIP_ROWS = 1 << 18, 8
ALIGNMENT = 16
"""On a GPU, chunks start at a multiple of this many rows, and rows at as many elements."""
_PADDED_TO, _LEAST_PADDED = 64, 256
_CACHE_LINE, _PAGE = 64, 4096


class Stages:
    """Steps are named by their position in the program."""

    def __init__(
        self, program: Program, inputs: Mapping[int, Tensor], sizes: Sequence[int]
    ) -> None:
        """``inputs`` holds an example for each input step."""
        self._program, self._sizes = program, list(sizes)
        steps = program.steps
        self.rows = next(len(t) for i, t in inputs.items() if steps[i].op == "block")
        self.examples = self._propagate(inputs)
        self.on_cpu = all(self.examples[step].device.type == "cpu" for step in inputs)
        results = [result for result in program.results if not result.is_residual]
        used = self._needed([result.step for result in results], set())

        self.heads = [i for i in used if self._is_head(steps[i])]
        uses = Counter(read for i in used for read in steps[i].reads())
        self.tails = [
            r.step
            for r in results
            if steps[r.step].op in _TAILS
            and not uses[r.step]
            and r.step not in self.heads
            and (r.join != "rows" or self._is_weight(steps[r.step].args[1]))
        ]
        ready = {*inputs, *self.heads}
        operands = [read for tail in self.tails for read in steps[tail].reads()]
        self.feeds = [
            step
            for step in dict.fromkeys(operands)
            if step not in ready and not self._is_weight(Ref(step))
        ]
        """Values that the kernel writes into buffers, for the tails."""
        # Summed in the kernel, a feed would need a buffer of its own. On a CPU the kernel runs on
        # strips, so that buffer is small.
        self.column_sums = [
            r.step for r in results if not self.on_cpu and self._sums_a_feed(steps[r.step])
        ]
        self.in_place = [
            r.step
            for r in results
            if r.step in self.heads
            and r.dtype == self.examples[r.step].dtype
            and (self.on_cpu or self.stride(r.step) == self.width(r.step))
        ]
        """Logits that are returned. Their matmul writes straight into the result."""
        done = {*self.tails, *self.column_sums, *self.in_place}
        others = [r for r in results if r.step not in done]
        self.written = [r.step for r in others if r.join == "rows"]
        """Results that the kernel writes into their place."""
        self.returned = [r.step for r in others if r.join != "rows"]

        self._kernel_steps = self._needed([*self.feeds, *self.written, *self.returned], ready)
        read = {r for step in self._kernel_steps for r in steps[step].reads()}
        read |= {*self.written, *self.returned}
        if self._kernel_steps and all(steps[s].op == "whole" for s in ready & read):
            read.add(next(i for i in inputs if steps[i].op == "block"))  # it gives the row count
        self.blocks = [s for s in sorted(ready & read) if steps[s].op != "whole"]
        self.fixed = [s for s in sorted(ready & read) if steps[s].op == "whole"]

        kept = {*operands, *self.in_place}
        spare = [head for head in self.heads if head not in kept and head in read]
        self.overwrites: dict[int, int] = {}
        """For a feed, the head whose buffer it takes over."""
        for feed in self.feeds:
            head = next((h for h in spare if self._same_buffer(h, feed)), None)
            if head is not None:
                spare.remove(head)
                self.overwrites[feed] = head
        self.targets = [*(f for f in self.feeds if f not in self.overwrites), *self.written]
        self.buffers = [
            step
            for step in (*self.heads, *self.feeds)
            if step not in self.overwrites and step not in self.in_place
        ]

    def width(self, step: int) -> int:
        return self.examples[step].numel() // self.rows

    def stride(self, step: int) -> int:
        """The distance between a buffer's rows. Fast matmuls need each row aligned.

        On a CPU, rows that lie whole pages apart also compete for the same few sets of the cache,
        which slows a matmul by up to a fifth. One more cache line spreads them out.
        """
        example, width = self.examples[step], self.width(step)
        if len(example) != self.rows or width < _LEAST_PADDED:
            return width
        if self.on_cpu:
            size = width * example.element_size()
            if size >= _PAGE:
                size += -size % _CACHE_LINE
                size += _CACHE_LINE * (size % _PAGE == 0)
            return size // example.element_size()
        return width if width % ALIGNMENT == 0 else width + -width % _PADDED_TO

    def row_bytes(self) -> int:
        """What one row takes in all the buffers."""
        return sum(self.stride(step) * self.examples[step].element_size() for step in self.buffers)

    def matmul_bytes(self) -> int:
        """What the operands and the results of matmuls inside the kernel take, for the examples."""
        steps, stored = self._program.steps, set()
        for index in (i for i in self._kernel_steps if steps[i].op in _MATMULS):
            stored |= {index, *steps[index].reads()}.intersection(self._kernel_steps)
        examples = (self.examples[index].untyped_storage() for index in stored)
        return sum({storage._cdata: storage.nbytes() for storage in examples}.values())

    def reduces(self) -> bool:
        """Whether the kernel reduces within each row. A sum over the rows takes no second pass."""
        firsts = {step: tree_leaves(example)[0] for step, example in self.examples.items()}
        widths = {s: t.numel() for s, t in firsts.items() if t.dim() and len(t) == self.rows}
        steps = (step for step in self._kernel_steps if step in widths)
        reads = ((step, read) for step in steps for read in self._program.steps[step].reads())
        return any(widths[step] < widths.get(read, 0) for step, read in reads)

    def strip_rows(self) -> int | None:
        """On a CPU the kernel takes this many rows at a time, so its temporaries stay in cache."""
        if not self.on_cpu or any(
            self._program.steps[s].op in _MATMULS for s in self._kernel_steps
        ):
            return None
        per_thread = max(1, _STRIP_ELEMENTS // self.widest())
        return max(_FEWEST_STRIP_ROWS, per_thread * torch.get_num_threads())

    def widest(self) -> int:
        return max([1, *map(self.width, (*self.blocks, *self.feeds))])

    def shape_of(self, step: int) -> list[int]:
        """A feed's shape for any number of rows. Its rows are in dimension 0."""
        return [-1, self.examples[step].shape[1]]

    def compute(self, *tensors: Tensor) -> list[Tensor]:
        """The kernel's values: first those that ``store`` writes, then the ``returned`` ones.

        It takes the ``blocks``, buffers for the ``targets``, then the ``fixed`` inputs.
        """
        rows, fixed = tensors[0].shape[0], tensors[len(self.blocks) + len(self.targets) :]
        values = dict(zip(self.blocks, tensors)) | dict(zip(self.fixed, fixed))
        for step in self._kernel_steps:
            values[step] = run_step(self._program.steps[step], values, rows, self._sizes)
        # Copies, since one may be a view of a buffer that is about to be overwritten.
        return [values[step].clone() for step in (*self.targets, *self.overwrites, *self.returned)]

    def store(self, values: Sequence[Tensor], *tensors: Tensor) -> list[Tensor]:
        """Write what ``compute`` gave for ``tensors`` into its buffers, and return the rest."""
        buffers = [*tensors[len(self.blocks) : len(self.blocks) + len(self.targets)]]
        buffers += [tensors[self.blocks.index(head)] for head in self.overwrites.values()]
        for buffer, value in zip(buffers, values):
            buffer.copy_(value.reshape(buffer.shape))
        return list(values[len(buffers) :])

    def kernel(self, *tensors: Tensor) -> list[Tensor]:
        return self.store(self.compute(*tensors), *tensors)

    def _propagate(self, inputs: Mapping[int, Tensor]) -> dict[int, Tensor]:
        mode = FakeTensorMode()
        mode.cache_enabled = False  # all modes share one cache, which keeps every size for ever
        with mode:
            values = {
                i: torch.empty(t.shape, dtype=t.dtype, device=t.device) for i, t in inputs.items()
            }
            for i, step in enumerate(self._program.steps):
                if not step.is_input:
                    values[i] = run_step(step, values, self.rows, self._sizes)
        return values

    def _is_weight(self, operand: Ref) -> bool:
        """Whether it is a whole input, perhaps transposed."""
        step = self._program.steps[operand.step]
        return (
            self._is_weight(step.args[0])
            if step.op == "aten.permute.default"
            else step.op == "whole"
        )

    def _is_head(self, step: Instruction) -> bool:
        if step.op not in _HEADS or step.kwargs:
            return False
        *bias, left, right = step.args
        return self._program.steps[left.step].op == "block" and all(
            map(self._is_weight, [*bias, right])
        )

    def _sums_a_feed(self, step: Instruction) -> bool:
        if step.op != "aten.sum.dim_IntList":
            return False
        return step.args[0].step in self.feeds and list(step.args[1] or ()) == [0]

    def _needed(self, wanted: list[int], ready: set[int]) -> list[int]:
        needed = set(wanted) - ready
        for index in reversed(range(len(self._program.steps))):
            if index in needed:
                needed |= set(self._program.steps[index].reads()) - ready
        return sorted(needed)

    def _same_buffer(self, head: int, feed: int) -> bool:
        a, b = self.examples[head], self.examples[feed]
        return (a.shape, a.dtype) == (b.shape, b.dtype)

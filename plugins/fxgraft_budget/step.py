"""A step as kernels and buffers, and the memory that it takes under a choice of offers.

The backward computes a recomputed value once, just before the first kernel that reads it. That is
where torch's partitioner and ``remat`` put it, and where ``pins`` keeps it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import (
    Buffer,
    Kernel,
    effect_of,
    is_call,
    is_pointwise,
    is_recomputed,
    is_spared,
    is_tangent,
    kernels_of,
    nbytes,
    tensors,
    views_of,
)
from fxgraft.inductor import draws
from fxgraft_budget.runs import ends_run

Sizer = Callable[[Any], int]
_GROWTH = 8


def is_remade(kernel: Kernel) -> bool:
    """Whether each reader gets a result of its own, as with an attention mask.

    Such a kernel makes much from little, so that keeping its result would save next to no time.
    """
    nodes = [kernel.node, *kernel.inlined]
    if not (kernel.makes and is_pointwise(kernel.node)) or any(map(effect_of, nodes)):
        return False
    if any(map(draws.is_seeded, nodes)):  # a draw comes from one seed, but is slow
        return False
    inputs = {source for node in nodes for source in node.all_input_nodes if not is_call(source)}
    operands = sum(map(nbytes, inputs)) + sum(buffer.size for buffer in kernel.reads)
    is_returned = any(u.op == "output" for view in views_of(kernel.node) for u in view.users)
    return not is_returned and _GROWTH * operands <= sum(buffer.size for buffer in kernel.makes)


@dataclass(frozen=True)
class Choice:
    """Kernels and buffers go by their positions in the ``Step``."""

    recomputed: frozenset[int] = frozenset()
    edits: tuple[fxgraft.Offer, ...] = ()
    """The offers that compress or tile."""


@dataclass
class Run:
    """One simulation. A slot is a position among the kernels that run, copies included.

    A buffer's copy has the buffer's number plus the number of buffers.
    """

    choice: Choice
    kernels: list[int]
    sizes: list[int]
    first: dict[int, int]
    last: dict[int, int]
    """The slots at which each buffer is made, and read for the last time."""
    last_forward: dict[int, int]
    wanted: dict[int, int]
    """The first slot of the backward that reads it."""
    live: list[int] = field(default_factory=list)
    peak: int = 0
    slot: int = 0
    """Where the peak is."""

    def is_alive(self, buffer: int, slot: int) -> bool:
        return self.first.get(buffer, slot + 1) <= slot <= self.last[buffer]

    def is_waiting(self, buffer: int, slot: int) -> bool:
        """Whether only a later kernel of the backward keeps it alive."""
        return self.last_forward.get(buffer, slot) < slot < self.wanted.get(buffer, slot)


class Step:
    def __init__(self, graph: Graph, size: Sizer) -> None:
        self.kernels = kernels = kernels_of(graph, size=size)
        self.buffers = [buffer for kernel in kernels for buffer in kernel.makes]
        self.maker = [index for index, kernel in enumerate(kernels) for _ in kernel.makes]
        number = {buffer: index for index, buffer in enumerate(self.buffers)}
        self.reads = [[number[b] for b in kernel.reads] for kernel in kernels]
        self.makes = [[number[b] for b in kernel.makes] for kernel in kernels]
        self._overwritable = [{number[b] for b in kernel.overwritable} for kernel in kernels]
        self.is_backward = [k.is_backward and k.node.op != "output" for k in kernels]
        self._is_update = [not is_pointwise(kernel.node) for kernel in kernels]
        self._is_generated = [kernel.is_generated for kernel in kernels]
        self._ends_run = list(map(ends_run, kernels))

        # Autograd holds the gradients of the outputs until the backward returns.
        self._tangents = len(self.buffers)
        for node in graph.find_nodes(op="placeholder"):
            if is_tangent(node) and not is_spared(node):
                dense = sum(size(t.numel()) * t.element_size() for t in tensors(node))
                self.buffers.append(Buffer(dense, node=node))
        self.held_by: dict[Node | None, list[int]] = {}
        for index, buffer in enumerate(self.buffers):
            self.held_by.setdefault(buffer.node, []).append(index)
        tagged = frozenset(
            index
            for index, kernel in enumerate(kernels)
            if not kernel.is_backward and is_recomputed(kernel.node)
        )
        self.readers: list[list[int]] = [[] for _ in self.buffers]
        for index, reads in enumerate(self.reads):
            for read in reads:
                self.readers[read].append(index)

        self._sizes = [buffer.size for buffer in self.buffers]
        self._scratch = [kernel.scratch for kernel in kernels]
        remade = [index for index, kernel in enumerate(kernels) if is_remade(kernel)]
        for index in remade:
            for made in self.makes[index]:
                self._sizes[made] = 0
                for reader in self.readers[made]:
                    self._scratch[reader] += self.buffers[made].size
                    self.reads[reader] = list({*self.reads[reader], *self.reads[index]})
        self.given = tagged | {index for index in remade if not self.is_backward[index]}
        """The kernels that every plan recomputes, with those of the user's checkpoints."""

    def buffers_of(self, nodes: Collection[Node]) -> list[int]:
        return [buffer for node in nodes for buffer in self.held_by.get(node, ())]

    def forward_makers(self, buffers: Collection[int]) -> set[int]:
        makers = {self.maker[buffer] for buffer in buffers if buffer < self._tangents}
        return {kernel for kernel in makers if not self.is_backward[kernel]}

    def fusible(self) -> frozenset[int]:
        """The kernels that torch's partitioner would recompute by itself.

        The backward inlines them into their readers, and keeps their operands anyway.
        """
        late = [{k for k in readers if self.is_backward[k]} for readers in self.readers]
        found = set()
        for index, kernel in enumerate(self.kernels):
            readers = {reader for buffer in self.makes[index] for reader in late[buffer]}
            if kernel.is_backward or not (kernel.overwritable and readers):
                continue
            sizes = [self.buffers[b].size for b in self.reads[index] if not late[b]]
            is_smaller = sum(sizes) < sum(buffer.size for buffer in kernel.makes) / 2
            if is_smaller and all(self._is_generated[reader] for reader in readers):
                found.add(index)
        return frozenset(found)

    def run(self, choice: Choice, *, is_optimistic: bool = False) -> Run:
        """``is_optimistic`` counts on all the sharing of memory that Inductor might find."""
        count, recomputed = len(self.buffers), set(choice.recomputed)
        sizes, scratch = list(self._sizes), list(self._scratch)
        for offer in (offer for offer in choice.edits if offer.kind == "tile"):
            recomputed |= self.forward_makers(self.buffers_of(offer.values))
            for buffer in self.buffers_of(offer.values):
                sizes[buffer] = 0
                for kernel in (*self.readers[buffer], *self.maker[buffer : buffer + 1]):
                    scratch[kernel] = self._scratch[kernel] + offer.scratch

        run = Run(choice, [], sizes * 2, {}, {}, {}, {})
        uses = self._lay_out(run, recomputed)
        changes = [0] * (len(uses) + 1)
        start = next((s for s, k in enumerate(run.kernels) if self.is_backward[k]), len(uses))
        for tangent in range(self._tangents, count):
            run.first[tangent], run.last[tangent] = start, len(uses) - 1
            changes[start] += sizes[tangent]
        for offer in (offer for offer in choice.edits if offer.kind == "compress"):
            buffers = [buffer for buffer in self.buffers_of(offer.values) if buffer in run.wanted]
            for buffer in buffers:
                frees = min(offer.frees // len(buffers), sizes[buffer])
                changes[run.first[buffer]] += sizes[buffer] - frees
                changes[run.last_forward[buffer] + 1] -= sizes[buffer]
                changes[run.wanted[buffer]] += sizes[buffer]
                changes[run.wanted[buffer] + 1] -= sizes[buffer] - frees
        self._add_up(run, uses, changes, scratch, is_optimistic)
        return run

    def _lay_out(self, run: Run, recomputed: set[int]) -> list[tuple[list[int], list[int]]]:
        """Put the kernels into slots, and return what each slot reads and makes."""
        count, maker = len(self.buffers), self.maker
        uses: list[tuple[list[int], list[int]]] = []
        first, last, copied = run.first, run.last, set()

        def place(kernel: int, makes: list[int], is_late: bool) -> None:
            slot, reads = len(uses), self.reads[kernel]
            if is_late:
                reads = [b + count if maker[b] in copied else b for b in reads]
                for buffer in reads:
                    run.wanted.setdefault(buffer, slot)
            else:
                run.last_forward.update(dict.fromkeys(reads + makes, slot))
            for buffer in reads:
                last[buffer] = slot
            for buffer in makes:
                first[buffer] = last[buffer] = slot
            uses.append((reads, makes))
            run.kernels.append(kernel)

        for kernel, is_late in enumerate(self.is_backward):
            missing, pending = [], [kernel] * is_late
            while pending:
                for buffer in self.reads[pending.pop()]:
                    if (source := maker[buffer]) in recomputed and source not in copied:
                        copied.add(source)
                        missing.append(source)
                        pending.append(source)
            for source in sorted(missing):
                place(source, [buffer + count for buffer in self.makes[source]], True)
            place(kernel, self.makes[kernel], is_late)
        return uses

    def _add_up(
        self,
        run: Run,
        uses: list[tuple[list[int], list[int]]],
        changes: list[int],
        scratch: list[int],
        is_optimistic: bool,
    ) -> None:
        """Generated kernels in a row may become one, so their operands are freed only after all."""
        count, sizes, last = len(self.buffers), run.sizes, run.last
        live, spent, was_generated = 0, 0, False
        touched: set[int] = set()
        for slot, (kernel, (reads, makes)) in enumerate(zip(run.kernels, uses)):
            live += changes[slot]
            is_generated = self._is_generated[kernel]
            if is_optimistic or not (is_generated and was_generated):
                live, spent, touched = live - spent, 0, set()
            was_generated = is_generated and not self._ends_run[kernel]
            overwritable, spare = self._overwritable[kernel], []
            for buffer in reads:
                if last[buffer] == slot:
                    spent += sizes[buffer]
                    # Inductor may spare a saved tensor, and one that a fused neighbour uses too.
                    is_saved = buffer in run.last_forward and buffer in run.wanted
                    is_sure = not is_saved and (buffer not in touched or self._is_update[kernel])
                    if buffer % count in overwritable and (is_sure or is_optimistic):
                        spare.append(sizes[buffer])
            for buffer in makes:
                if sizes[buffer] in spare:
                    spare.remove(sizes[buffer])
                    spent -= sizes[buffer]
                else:
                    live += sizes[buffer]
                if last[buffer] == slot:
                    spent += sizes[buffer]
            touched.update(reads, makes)
            run.live.append(live + scratch[kernel])
        run.peak = max(run.live)
        run.slot = run.live.index(run.peak)

    def alive_at_peak(self, run: Run) -> list[Buffer]:
        """Largest first."""
        alive = (b for b in run.first if run.sizes[b] and run.is_alive(b, run.slot))
        return sorted((self.buffers[b % len(self.buffers)] for b in alive), key=lambda b: -b.size)

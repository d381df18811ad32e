"""The model of a graph's memory: its kernels in order, under a choice of offers.

The backward computes a recomputed value once, just before the first kernel that reads it. That is
where torch's partitioner puts it, and where a plan keeps it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from fxgraft.answers import Offer
from fxgraft.graph.costs import seconds
from fxgraft.graph.facts import is_freed, is_spared, is_tangent
from fxgraft.graph.fusion import Stored
from fxgraft.graph.kernels import Buffer, kernels_of
from fxgraft.graph.lifetimes import FREES_TANGENTS, Allocation, Sizer, Sizes, Timeline, add_up
from fxgraft.graph.partition import will_recompute
from fxgraft.graph.values import is_tensor, value

Span = tuple[int, int, int]
"""Some bytes, with the first and the last slot in which they are alive."""


def timeline(
    graph: Graph | Sequence[Node],
    *,
    stored: Stored = "likely",
    at: Sizes | None = None,
    spared: Collection[Node] = (),
) -> Timeline:
    """An estimate for these nodes in this order. ``spared`` tangents take no memory."""
    model = Model(graph, stored, Sizer(at), spared=spared)
    return model.timeline(model.run(Choice(model.given)))


def peak_bytes(graph: Graph, *, fusion: bool = True) -> int:
    """The most bytes that the graph holds at once, if it runs in its present order."""
    return Model(graph, "likely" if fusion else "all", Sizer()).run(Choice()).peak


@dataclass(frozen=True)
class Choice:
    """Kernels and buffers go by their positions in the ``Model``."""

    recomputed: frozenset[int] = frozenset()
    edits: tuple[Offer, ...] = ()
    """The offers that compress or tile."""


@dataclass
class Run:
    """One simulation. A slot is a position among the kernels that run, copies included.

    A buffer's copy has the buffer's number plus the number of buffers.
    """

    choice: Choice
    sizes: list[int]
    kernels: list[int] = field(default_factory=list)
    uses: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """What each slot reads and makes."""
    first: dict[int, int] = field(default_factory=dict)
    last: dict[int, int] = field(default_factory=dict)
    """The slots at which each buffer is made, and read for the last time."""
    freed: dict[int, int] = field(default_factory=dict)
    """The last slot in which it takes memory."""
    last_forward: dict[int, int] = field(default_factory=dict)
    wanted: dict[int, int] = field(default_factory=dict)
    """The first slot of the backward that reads it."""
    backward_starts: int | None = None
    live: list[int] = field(default_factory=list)
    held: int = 0
    """From the forward to the backward."""
    peak: int = 0
    """With what the model's ``repeats`` add."""
    slot: int = 0
    """Where the peak is."""

    def is_alive(self, buffer: int, slot: int) -> bool:
        return self.first.get(buffer, slot + 1) <= slot <= self.last[buffer]

    def is_held(self, buffer: int) -> bool:
        return self.first.get(buffer, math.inf) < (self.backward_starts or 0) <= self.last[buffer]

    def is_waiting(self, buffer: int, slot: int) -> bool:
        """Whether only a later kernel of the backward keeps it alive."""
        return self.last_forward.get(buffer, slot) < slot < self.wanted.get(buffer, slot)


class Model:
    def __init__(
        self,
        graph: Graph | Sequence[Node],
        stored: Stored,
        sizer: Sizer,
        *,
        spared: Collection[Node] = (),
        unseen: Mapping[str, int] | None = None,
        repeats: int = 0,
        beside: int = 0,
    ) -> None:
        """``unseen`` has further bytes that are alive while a kernel runs, by its node's name.
        What the forward holds counts ``repeats`` more times in the peak, for other calls' sake.
        Other code allocates ``beside`` between the forward and the backward.

        A model of a plan counts only on the sharing of memory that is sure. Any other counts on all
        that Inductor might find, so that what is compared with it does not look better than it is.
        """
        nodes = list(graph.nodes if isinstance(graph, Graph) else graph)
        self._sizer, self._is_plan = sizer, stored == "planned"
        self.repeats, self._beside = repeats, beside
        handed = (n for n in nodes if n.op == "placeholder" and is_tensor(n) and is_freed(n))
        inputs = {
            node: Buffer(value(node).numel() * value(node).element_size(), node)
            for node in handed
            if not (node in spared or is_spared(node))
        }
        self.kernels = kernels = kernels_of(nodes, stored, inputs)
        self.buffers = [
            *(buffer for kernel in kernels for buffer in kernel.makes),
            *inputs.values(),
        ]
        self.maker = [index for index, kernel in enumerate(kernels) for _ in kernel.makes]
        self._inputs = range(len(self.maker), len(self.buffers))
        self.maker += [-1] * len(inputs)
        number = {buffer: index for index, buffer in enumerate(self.buffers)}
        self.reads = [[number[b] for b in kernel.reads] for kernel in kernels]
        self.makes = [[number[b] for b in kernel.makes] for kernel in kernels]
        self._overwritable = [{number[b] for b in kernel.overwritable} for kernel in kernels]
        self.is_backward = [k.is_backward and k.node.op != "output" for k in kernels]
        self.readers: list[list[int]] = [[] for _ in self.buffers]
        for index, reads in enumerate(self.reads):
            for read in reads:
                self.readers[read].append(index)
        self._held_by: dict[Node, list[int]] = {}
        for index, buffer in enumerate(self.buffers):
            self._held_by.setdefault(buffer.node, []).append(index)

        # Only a joint graph pays for its tangents. A backward by itself is handed them.
        is_joint = any(not kernel.is_backward for kernel in kernels[:-1])
        self._tangents = {b for b in self._inputs if is_joint and is_tangent(self.buffers[b].node)}
        self._handed = set(self._inputs) - self._tangents
        self._sizes = [sizer(buffer.bytes)[0] for buffer in self.buffers]
        self._stated = [sizer(kernel.node.meta.get("scratch_bytes", 0)) for kernel in kernels]
        self._unseen = [(unseen or {}).get(kernel.node.name, 0) for kernel in kernels]
        remade = [i for i, kernel in enumerate(kernels) if self._is_plan and kernel.is_remade]
        for index in remade:
            for made in self.makes[index]:
                for reader in self.readers[made]:
                    self._unseen[reader] += self._sizes[made]
                    self.reads[reader] = list({*self.reads[reader], *self.reads[index]})
                self._sizes[made] = 0
        tagged = (i for i, kernel in enumerate(kernels) if will_recompute(kernel.node))
        self.given = frozenset(i for i in (*tagged, *remade) if not kernels[i].is_backward)
        """The kernels that every plan recomputes, as those of the user's checkpoints."""

    def seconds(self) -> float:
        """Of all its kernels, each run once."""
        moved = (sum(self._sizes[b] for b in (*r, *m)) for r, m in zip(self.reads, self.makes))
        return sum(seconds([k.node, *k.inlined], moved=n) for k, n in zip(self.kernels, moved))

    def buffers_of(self, nodes: Collection[Node]) -> list[int]:
        return [buffer for node in nodes for buffer in self._held_by.get(node, ())]

    def forward_makers(self, buffers: Collection[int]) -> set[int]:
        makers = {self.maker[buffer] for buffer in buffers} - {-1}
        return {kernel for kernel in makers if not self.is_backward[kernel]}

    def run(self, choice: Choice) -> Run:
        recomputed, sizes = set(choice.recomputed), list(self._sizes)
        for offer in (offer for offer in choice.edits if offer.kind == "tile"):
            recomputed |= self.forward_makers(buffers := self.buffers_of(offer.values))
            for buffer in buffers:
                sizes[buffer] = 0
        run = Run(choice, sizes * 2)
        self._lay_out(run, recomputed)
        self._free(run)
        spans = [span for buffer, span in self._spans(run) if buffer not in self._handed]
        scratch, start = self._scratch(choice), run.backward_starts or 0
        alive = add_up(spans, len(run.kernels))
        run.live = [size + scratch[kernel] for size, kernel in zip(alive, run.kernels)]
        run.held = sum(size for size, first, last in spans if first < start <= last)
        if self._beside and start:
            run.live[start] = max(run.live[start], run.held + self._beside)
        run.slot = run.live.index(highest := max(run.live)) if run.live else (highest := 0)
        run.peak = highest + self.repeats * run.held
        return run

    def timeline(self, run: Run) -> Timeline:
        count, start = len(self.buffers), run.backward_starts
        users: dict[int, list[Node]] = {buffer: [] for buffer in run.first}
        for kernel, (reads, makes) in zip(run.kernels, run.uses):
            for buffer in (*reads, *makes):
                users[buffer].append(self.kernels[kernel].node)
        allocations = []
        for buffer, (size, first, last) in self._spans(run):
            source = self.buffers[buffer % count]
            whole, formula = self._sizer(source.bytes)
            role = "saved" if buffer in run.wanted and buffer in run.last_forward else "temporary"
            found = Allocation(size, first, last, role, formula if size == whole else "")  # type: ignore[arg-type]
            found.is_input, found.users = buffer in self._handed, users[buffer]
            is_late = start is not None and first >= start and not found.is_input
            allocations.append(found.describe(source.node, is_late=is_late))
        scratch = self._scratch(run.choice)
        for slot, kernel in enumerate(run.kernels):
            if size := scratch[kernel]:
                node, (stated, formula) = self.kernels[kernel].node, self._stated[kernel]
                found = Allocation(size, slot, slot, formula=formula * (size == stated))
                found.describe(node, is_late=False).users = [node]
                found.role = "tiled" if "tiled_bytes" in node.meta else "scratch"
                allocations.append(found)
        steps = [self.kernels[kernel].node.name for kernel in run.kernels]
        return Timeline(allocations, steps, start, self._sizer.sizes)

    def _lay_out(self, run: Run, recomputed: set[int]) -> None:
        """Put the kernels into slots."""
        count, maker = len(self.buffers), self.maker
        first, last, copied = run.first, run.last, set()

        def place(kernel: int, makes: list[int], is_late: bool) -> None:
            slot, reads = len(run.uses), self.reads[kernel]
            if is_late:
                if run.backward_starts is None:
                    run.backward_starts = slot
                reads = [b + count if maker[b] in copied else b for b in reads]
                for buffer in reads:
                    run.wanted.setdefault(buffer, slot)
            else:
                run.last_forward.update(dict.fromkeys(reads + makes, slot))
            for buffer in reads:
                last[buffer] = slot
            for buffer in makes:
                first[buffer] = last[buffer] = slot
            run.uses.append((reads, makes))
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
        for buffer in self._inputs if run.kernels else ():
            is_tangent = buffer in self._tangents
            first[buffer] = start = (run.backward_starts or 0) * is_tangent
            is_held = is_tangent and not FREES_TANGENTS
            last[buffer] = len(run.uses) - 1 if is_held else max(start, last.get(buffer, 0))

    def _free(self, run: Run) -> None:
        """Generated kernels in a row may become one, so their operands are freed only after all."""
        count, sizes, last = len(self.buffers), run.sizes, run.last
        run.freed = freed = dict(last)
        spent: list[int] = []
        touched: set[int] = set()
        was_generated = False
        for slot, (index, (reads, makes)) in enumerate(zip(run.kernels, run.uses)):
            kernel = self.kernels[index]
            is_fused = kernel.is_generated and was_generated and slot != run.backward_starts
            if not (self._is_plan and is_fused):
                freed.update(dict.fromkeys(spent, slot - 1))
                spent, touched = [], set()
            was_generated = kernel.is_generated and not kernel.is_update
            dying = [buffer for buffer in (*reads, *makes) if last[buffer] == slot]
            wanted = [sizes[buffer] for buffer in makes]
            for buffer in dying:
                # Inductor may spare a saved tensor, and one that a fused neighbour uses too.
                is_saved = buffer in run.wanted and buffer in run.last_forward
                is_sure = not is_saved and (buffer not in touched or kernel.is_update)
                is_spare = (
                    buffer % count in self._overwritable[index] and self.maker[buffer % count] >= 0
                )
                if is_spare and sizes[buffer] in wanted and (is_sure or not self._is_plan):
                    wanted.remove(sizes[buffer])
                    freed[buffer] = slot - 1
                else:
                    spent.append(buffer)
            touched.update(reads, makes)
        freed.update(dict.fromkeys(spent, len(run.uses) - 1))

    def _spans(self, run: Run) -> Iterator[tuple[int, Span]]:
        """A compressed buffer has three: whole in the forward, packed, and whole again."""
        packed: dict[int, int] = {}
        for offer in (offer for offer in run.choice.edits if offer.kind == "compress"):
            buffers = [buffer for buffer in self.buffers_of(offer.values) if buffer in run.wanted]
            packed |= {b: max(0, run.sizes[b] - offer.frees // len(buffers)) for b in buffers}
        for buffer, first in run.first.items():
            size, last = run.sizes[buffer], run.freed[buffer]
            if buffer in packed and buffer in run.last_forward:
                yield buffer, (size, first, run.last_forward[buffer])
                yield buffer, (packed[buffer], first, first := run.wanted[buffer])
            yield buffer, (size, first, last)

    def _scratch(self, choice: Choice) -> list[int]:
        tiled: dict[int, int] = {}
        for offer in (offer for offer in choice.edits if offer.kind == "tile"):
            for buffer in self.buffers_of(offer.values):
                tiled |= dict.fromkeys((*self.readers[buffer], self.maker[buffer]), offer.scratch)
        own = enumerate(zip(self._stated, self._unseen))
        return [stated + unseen + tiled.get(index, 0) for index, ((stated, _), unseen) in own]

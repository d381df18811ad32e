"""Finds a ladder of plans, each slower and smaller than the one before.

It looks at the kernel where memory peaks, takes the moves that free the most there for their time,
and simulates again. The ladder does not depend on the budget, which only says where to stop. So a
lower budget never gets a larger plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from fxgraft.answers import Offer
from fxgraft.graph import closure
from fxgraft.graph.memory import Choice, Model, Run
from fxgraft.graph.values import is_scalar

IN_A_PART = "fxgraft_in_a_part"
"""Annotates the ops of an unrolled part. Recomputing one alone would not lower the peak."""
_RUNG = 0.03
"""The least share by which a plan is smaller than the one before. The model's error varies less."""
_FINE_UP_TO = 1500
"""A graph with more kernels than this takes longer strides, to keep the simulations few."""
_LAST_RUNG = 0.01
_PATIENCE = 16
"""It gives up after this many simulations in a row that do not lower the peak."""
_MOST_STARTS, _MOST_UNDONE = 24, 8
_LONGEST_CHAIN = 48
_FREE = 1e-12


@dataclass(frozen=True)
class Move:
    key: tuple[str, int]
    frees: int
    """At the present peak."""
    seconds: float
    kernels: frozenset[int] = frozenset()
    edit: Offer | None = None
    buffers: frozenset[int] = frozenset()
    """Those whose lives it changes or counts on. Moves that share one are not taken together."""


class Search:
    def __init__(self, model: Model, offers: Sequence[Offer]) -> None:
        self.model = model
        self.recomputations: dict[Node, Offer] = {}
        for offer in sorted(offers, key=lambda offer: -offer.seconds):
            if offer.kind == "recompute":
                self.recomputations |= dict.fromkeys(offer.values, offer)
        self._edits = [offer for offer in offers if offer.kind != "recompute"]
        self._buffers = {id(o): frozenset(model.buffers_of(o.values)) for o in self._edits}
        self._seconds: dict[int, float] = {}
        """For each kernel that can be recomputed."""
        for index, kernel in enumerate(model.kernels):
            members = [kernel.node, *(n for n in kernel.inlined if not is_scalar(n))]
            if not kernel.is_backward and all(n in self.recomputations for n in members):
                self._seconds[index] = max(self.recomputations[n].seconds for n in members)

    def seconds(self, run: Run) -> float:
        """What the plan adds to the time of a step."""
        chosen = run.choice.recomputed - self.model.given
        return sum(map(self._seconds.__getitem__, chosen)) + sum(
            o.seconds for o in run.choice.edits
        )

    def best(self, aim: int) -> Run:
        """The first plan of the ladder that stays within ``aim``, or else the last."""
        for run in self.ladder():
            if run.peak <= aim:
                return run
        return self._coarsened(run)

    def _coarsened(self, run: Run) -> Run:
        """Each halving of a tile frees less and costs more. Undo those that hardly help."""
        most, alike = run.peak * (1 + _LAST_RUNG), dict[frozenset[int], list[Offer]]()
        for offer in sorted(self._edits, key=lambda offer: offer.seconds):
            alike.setdefault(self._buffers[id(offer)], []).append(offer)
        ladders = {id(o): alike[self._buffers[id(o)]] for o in run.choice.edits if o.kind == "tile"}
        # Layers that are alike have ladders that are alike, and are tried together.
        groups: dict[tuple[int, ...], list[list[Offer]]] = {}
        for offer in (offer for offer in run.choice.edits if id(offer) in ladders):
            cheaper = [other for other in ladders[id(offer)] if other.seconds < offer.seconds]
            groups.setdefault(tuple(other.scratch for other in cheaper), []).append(cheaper)
        for group in groups.values():
            for offers in zip(*group):
                moves = [Move(("coarser", 0), 0, 0, edit=offer) for offer in offers]
                if (coarser := self.model.run(self._with(run.choice, moves))).peak <= most:
                    run = coarser
                    break
        return run

    def ladder(self) -> Iterator[Run]:
        """Offers that cost nothing are in every plan, and so is the recomputation of parts."""
        free = [Move(("free", 0), 0, 0, edit=offer) for offer in self._edits if not offer.seconds]
        nodes = {kernel: self.model.kernels[kernel].node for kernel in self._seconds}
        parts = {k for k, node in nodes.items() if IN_A_PART in (node.meta.get("custom") or ())}
        rung = lowest = self.model.run(self._with(Choice(self.model.given | parts), free))
        yield rung
        starts: Iterator[tuple[Run, set[int]]] = iter([(lowest, set())])
        for _ in range(_MOST_STARTS):
            if (start := next(starts, None)) is None:
                break
            before = lowest
            for run in self._descend(*start):
                if _height(run) < _height(lowest):
                    lowest = run
                if run.peak <= rung.peak * (1 - _RUNG):
                    yield (rung := run)
            if lowest is not before or not start[1]:
                starts = self._undoing(lowest, start[1])
        if self.model.repeats:  # one of many calls may as well hold nothing but its inputs
            kernels = frozenset(self._seconds) - self._edited_makers(lowest)
            everything = replace(lowest.choice, recomputed=self.model.given | kernels)
            lowest = min(lowest, self.model.run(everything), key=_height)
        if lowest.peak <= rung.peak * (1 - _LAST_RUNG):
            yield lowest

    def _edited_makers(self, run: Run) -> set[int]:
        edited = [b for offer in run.choice.edits for b in self._buffers[id(offer)]]
        return self.model.forward_makers(edited)

    def _descend(self, run: Run, kept: set[int]) -> Iterator[Run]:
        """Takes moves while they help. It recomputes none of the kernels in ``kept``."""
        banned: set[tuple[str, int]] = set()
        idle, most = 0, len(self.model.kernels)
        yield run
        while idle < _PATIENCE and (moves := self._batch(run, kept, banned)[:most]):
            after, idle = self.model.run(self._with(run.choice, moves)), idle + 1
            if _height(after) < _height(run):
                if after.peak < run.peak:
                    idle, banned = 0, set()
                run, most = after, 2 * most
                yield run
            elif len(moves) > 1:
                most = len(moves) // 2
            else:
                banned.add(moves[0].key)

    def _undoing(self, run: Run, kept: set[int]) -> Iterator[tuple[Run, set[int]]]:
        """A long chain of copies is alive all at once. Saving one of its links cuts it in two."""
        model, count = self.model, len(self.model.buffers)
        copies = [b for b in run.first if b >= count and run.is_alive(b, run.slot)]
        copies.sort(key=lambda buffer: (-run.sizes[buffer], -run.first[buffer]))
        makers = dict.fromkeys(model.maker[buffer - count] for buffer in copies)
        for kernel in [k for k in makers if k in run.choice.recomputed - model.given][
            :_MOST_UNDONE
        ]:
            choice = replace(run.choice, recomputed=run.choice.recomputed - {kernel})
            yield model.run(choice), kept | {kernel}

    def _batch(self, run: Run, kept: set[int], banned: set[tuple[str, int]]) -> list[Move]:
        """The best moves, until they would go half the way to the next rung."""
        moves = [*self._recomputing(run), *self._editing(run)]
        moves = [move for move in moves if move.frees > 0 and move.key not in banned]
        moves = [move for move in moves if kept.isdisjoint(move.kernels)]
        moves.sort(key=lambda move: -move.frees / max(move.seconds, _FREE))
        batch: list[Move] = []
        touched: set[int] = set()
        missing = run.peak * _RUNG / 2 * min(max(1, len(self.model.kernels) / _FINE_UP_TO) ** 2, 8)
        for move in moves:
            if missing > 0 and touched.isdisjoint(move.buffers):
                batch.append(move)
                touched |= move.buffers
                missing -= move.frees
        return batch

    def _recomputing(self, run: Run) -> Iterator[Move]:
        """For each kernel whose results wait at the peak: it alone, and it with its ancestors."""
        model, slot = self.model, run.slot
        # A call to a library would also split the run of generated kernels that holds the peak.
        start = slot
        while start and model.kernels[run.kernels[start]].is_generated:
            start -= 1
        edited = {b for offer in run.choice.edits for b in self._buffers[id(offer)]}
        for kernel in self._seconds:
            makes = model.makes[kernel]
            frees = sum(
                run.sizes[b] for b in makes if run.is_waiting(b, slot) or run.is_waiting(b, start)
            )
            frees += model.repeats * sum(run.sizes[b] for b in makes if run.is_held(b))
            if not frees or kernel in run.choice.recomputed or not edited.isdisjoint(makes):
                continue
            for name, kernels in (("alone", {kernel}), ("chain", self._chain(run, kernel))):
                if name == "chain" and len(kernels) == 1:
                    continue
                read = {b for k in kernels for b in model.reads[k] if model.maker[b] not in kernels}
                kept = sum(run.sizes[b] for b in read if not self._is_at_hand(run, b))
                if model.repeats:
                    saved = (b for b in read if model.maker[b] not in run.choice.recomputed)
                    kept += model.repeats * sum(run.sizes[b] for b in saved if not run.is_held(b))
                seconds = sum(map(self._seconds.__getitem__, kernels))
                buffers = frozenset((*makes, *read))
                yield Move((name, kernel), frees - kept, seconds, frozenset(kernels), None, buffers)

    def _is_at_hand(self, run: Run, buffer: int) -> bool:
        """Whether the backward can read it with no more memory at the peak."""
        if self.model.maker[buffer] in run.choice.recomputed:
            return buffer + len(self.model.buffers) in run.first
        return run.is_held(buffer) if self.model.repeats else run.last[buffer] >= run.slot

    def _chain(self, run: Run, kernel: int) -> set[int]:
        model, budget = self.model, iter(range(_LONGEST_CHAIN))

        def sources(reader: int) -> Iterator[int]:
            for buffer in model.reads[reader] if next(budget, None) is not None else ():
                if model.maker[buffer] in self._seconds and not self._is_at_hand(run, buffer):
                    yield model.maker[buffer]

        return set(closure([kernel], sources))

    def _editing(self, run: Run) -> Iterator[Move]:
        model, slot, count = self.model, run.slot, len(self.model.buffers)
        chosen = {b: offer for offer in run.choice.edits for b in self._buffers[id(offer)]}
        for index, offer in enumerate(self._edits):
            buffers = self._buffers[id(offer)]
            rivals = list({id(chosen[b]): chosen[b] for b in buffers if b in chosen}.values())
            if any(rival is offer for rival in rivals):
                continue
            seconds = offer.seconds - sum(rival.seconds for rival in rivals)
            if offer.kind == "compress":
                is_waiting = any(run.is_waiting(buffer, slot) for buffer in buffers)
                frees = offer.frees * (is_waiting + model.repeats) * (not rivals)
            else:
                both = (b for buffer in buffers for b in (buffer, buffer + count))
                frees = sum(run.sizes[b] for b in both if run.is_alive(b, slot))
                frees += model.repeats * sum(run.sizes[b] for b in buffers if run.is_held(b))
                kernel = run.kernels[slot]
                if not buffers.isdisjoint(model.reads[kernel] + model.makes[kernel]):
                    frees += max((rival.scratch for rival in rivals), default=0) - offer.scratch
                repeated = model.forward_makers(buffers) & run.choice.recomputed
                seconds -= sum(self._seconds.get(kernel, 0) for kernel in repeated)
            yield Move(("edit", index), frees, seconds, edit=offer, buffers=buffers)

    def _with(self, choice: Choice, moves: Sequence[Move]) -> Choice:
        """A new edit takes the place of what was chosen for the same values."""
        recomputed, edits = set(choice.recomputed), list(choice.edits)
        for move in moves:
            recomputed |= move.kernels
            if move.edit is not None:
                buffers = self._buffers[id(move.edit)]
                edits = [o for o in edits if buffers.isdisjoint(self._buffers[id(o)])]
                edits.append(move.edit)
                recomputed -= self.model.forward_makers(buffers) - self.model.given
        return Choice(frozenset(recomputed), tuple(edits))


def _height(run: Run) -> tuple[int, int]:
    """Where several kernels reach the peak, lowering one of them is progress."""
    return run.peak, run.live.count(run.live[run.slot])

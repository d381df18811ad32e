"""Measures a step's memory stretch by stretch, and finds what lay beside the calls' own."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fxgraft.answers import Budget
from fxgraft.backend.step.pool import Pool
from fxgraft.backend.step.records import Layout, Sample, own_bytes
from fxgraft.backend.step.variants import Footprint
from fxgraft.backend.symbols import Numbers
from fxgraft.graph.values import tensors_in
from fxgraft.inductor import census
from fxgraft.inductor.meters import Lap, Watch, meter_of


class _Older:
    """Storages from before the first call. Those that the step frees or empties were its own."""

    def __init__(self, storages: Iterable[torch.UntypedStorage]) -> None:
        self._storages = [(weakref.ref(storage), storage.nbytes()) for storage in storages]

    def gone(self) -> int:
        pairs = ((reference(), size) for reference, size in self._storages)
        return sum(size for storage, size in pairs if storage is None or not storage.nbytes())


class Gauge:
    """Where the device's memory cannot be read, only the gradients are beside the calls."""

    def __init__(self, pool: Pool, args: Sequence[Any], *, is_new: bool) -> None:
        """A step at sizes that are new is searched for what it has allocated so far."""
        is_wanted = pool.trains and not (pool.is_whole and pool.budget == Budget())
        self._pool, self._meter = pool, meter_of(pool.device) if is_wanted else None
        self._watch: Watch | None = None
        self._laps: list[Lap] = []
        self._history = self._others = None
        self._copied: dict[int, _Older] = {}
        self._spared: dict[int, int] = {}
        if self._meter is None or not is_new:
            return
        saved = census.storages(census.saved_before(args), pool.device)
        self._meter.adopt([*saved, *census.storages(tensors_in(list(args)), pool.device)])
        self._history = _Older(saved)
        if pool.older_bytes is None and not pool.is_whole:
            found = census.tensors()
            self._meter.adopt(census.storages(found, pool.device))
            # What an earlier step has left may go at any time.
            left = [*census.gradients(found), *census.with_history(found)]
            known = set(map(id, held := [*saved, *census.storages(left, pool.device)]))
            self._others = _Older(
                s for s in census.storages(found, pool.device) if id(s) not in known
            )
            del held

    def start(self) -> None:
        self._watch = Watch(self._meter) if self._meter else None

    def lap(self) -> None:
        if self._watch:
            self._laps.append(self._watch.lap())

    def note_copies(self, call: int, args: Sequence[Any]) -> None:
        """This call keeps copies of its inputs, where another plan would keep those alive."""
        made = (x for x in tensors_in(list(args)) if x.grad_fn is not None)
        self._copied[call] = _Older(census.storages(made, self._pool.device))

    def backward_begins(self, call: int) -> None:
        if call in self._copied:
            self._spared[call] = self._copied.pop(call).gone()

    def level(self) -> int | None:
        """At the last lap, above that at the first."""
        return self._laps[-1].level - self._laps[0].level if self._laps else None

    def sample(
        self, layout: Layout, sizes: list[Numbers], prints: Sequence[Footprint]
    ) -> tuple[Sample, list[int]]:
        """What the step has shown, and the peak that each of its stretches surely had."""
        self._watch = None
        if self._others:
            self._pool.older_bytes = self._others.gone()
        before = (self._pool.older_bytes or 0) + (self._history.gone() if self._history else 0)
        beside, at_start, levels, gradients = [], [], [], 0
        laps = [*zip(self._laps, self._laps[1:])]
        for index, ((call, part), held) in enumerate(zip(layout.stretches, layout.waiting(prints))):
            own, site = own_bytes(prints[call], part), layout.sites[call]
            start = more = gradients
            peak = held + own + more if not laps else 0
            if index < len(laps):
                (first, *_), (_, least, most) = laps[index]
                base = self._laps[0].level
                start, peak = first - base - held, least - base
                start -= (prints[call].held + prints[call].tangents) * (part == "backward")
                # A call may take all that its timeline says, even if it has not this time.
                more = max(start, (most if part == "after" else least) - base - held - own)
                spans = ((*layout.spans[c], size) for c, size in self._spared.items())
                more += sum(size for a, b, size in spans if a < index <= b)
            gradients += site.pool.gradient_bytes() * (part == "backward" and not site.accumulates)
            beside.append(more)
            levels.append(peak + before)
            at_start += [start] * (part == "forward")
        return Sample(sizes, beside, at_start, before), levels

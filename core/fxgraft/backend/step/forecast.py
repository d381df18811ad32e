"""Gives each call of a step the fastest of its graph's plans that leaves room for the others."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from fxgraft.answers import Budget
from fxgraft.backend.step.pool import Choice, Form, Pool
from fxgraft.backend.step.records import Layout, Sample, Stretch
from fxgraft.backend.step.variants import Footprint
from fxgraft.planner.allotting import Calls, allot

_PAST = -(1 << 62)
_FOR_COLLECTIVES = 0.06
"""Other threads free their buffers, at times that vary from step to step."""


class Allowance(NamedTuple):
    budget: Budget
    total: int | None = None
    """The bytes that all tensors may take, if the budget bounds those."""
    held: int = 0
    """What they take as the step's first call begins."""
    buckets: int = 0
    """What DDP has allocated just before that call. It makes its buckets anew in one step."""
    is_distributed: bool = False

    def of(self, inductor: int, before: int) -> int:
        """What a step may allocate, given Inductor's peak and what it has by its first call.

        0 asks for the smallest plans.
        """
        share = self.budget.share
        limits = [self.budget.bytes, None if share is None else int(share * inductor)]
        limits.append(None if self.total is None else self.total - self.held + before)
        return min((max(1, limit) for limit in limits if limit is not None), default=0)

    def usable(self, limit: int) -> int:
        """What the plans may fill of it."""
        share = 1 - _FOR_COLLECTIVES * self.is_distributed
        return limit and max(1, int(share * limit) - self.buckets * (self.budget.total is None))


@dataclass
class Allotment:
    """All figures are from the step's start, so they include what it has by its first call."""

    layout: Layout
    sample: Sample
    choices: list[Choice]
    prints: list[Footprint]
    levels: list[int]
    """The peak of each stretch."""
    peak: int
    allowed: int
    limit: int
    """The budget in bytes, of which ``allowed`` may leave a reserve."""
    inductor: int
    versions: list[int]
    wishing: Set[Pool] = frozenset()
    """The graphs that are to compile another plan at their next call."""

    @property
    def seconds(self) -> float:
        return sum(found.seconds for found in self.prints)

    def start_of(self, call: int) -> int:
        """The bytes that the step has added by the time of this call."""
        place = self.layout.places[Stretch(call, "forward")]
        spans = zip(self.prints, self.layout.spans)
        return self.sample.at_start[call] + sum(p.held for p, (a, b) in spans if a <= place < b)


class Forecast:
    def __init__(
        self, layout: Layout, sample: Sample, sure: float, done: Sequence[Choice] = ()
    ) -> None:
        """``sure`` is the share of the sample's figures that is surely reached.

        The first calls have been made, and have taken the choices in ``done``.
        """
        self.layout, self.sample, self._done = layout, sample, done
        self.beside = [size + sample.before for size in sample.beside]
        self.calls = [*zip(layout.sites, sample.sizes)]
        own = layout.levels([site.pool.inductors(sizes) for site, sizes in self.calls])
        peers = layout.levels([site.pool.peers(sizes) for site, sizes in self.calls])
        self.inductor = max(int(min(b, sure * b)) + size for b, size in zip(self.beside, peers))
        self.plain_peak = max(map(sum, zip(self.beside, own)))
        if len(self.calls) == 1 and layout.sites[0].pool.is_whole:
            self.inductor = layout.sites[0].pool.lean_peak(sample.sizes[0])

    def allot(self, allowance: Allowance) -> Allotment:
        """With one plan for each call, or else with one for each of its pieces."""
        allowed = allowance.usable(limit := allowance.of(self.inductor, self.sample.before))
        found = [self._allot(allowed, limit, is_mixed=False)]
        if found[0].seconds and any(len(self._form(c, True).options) > 1 for c in self._open()):
            found.append(self._allot(allowed, limit, is_mixed=True))
        return min(found, key=lambda each: (max(allowed, each.peak), each.seconds))

    def _open(self) -> range:
        return range(len(self._done), len(self.calls))

    def _form(self, call: int, is_mixed: bool) -> Form:
        (pool, accumulates, is_hooked), sizes = self.calls[call]
        fixed = self._done[call] if call < len(self._done) else is_hooked and pool.pinned(sizes)
        if fixed:
            return Form([[(fixed[0], pool.footprint(fixed, sizes, accumulates))]])
        return pool.form(sizes, accumulates, is_mixed and not is_hooked)

    def _allot(self, allowed: int, limit: int, *, is_mixed: bool) -> Allotment:
        forms = [self._form(call, is_mixed) for call in range(len(self.calls))]
        groups, beside = self._moments(forms)
        distinct = list(dict.fromkeys(itertools.chain(*groups)))
        taken = dict(zip(distinct, allot(distinct, beside, allowed)[0]))
        choices = list(self._done)
        for call in self._open():
            pieces = zip(forms[call].options, groups[call])
            choice = tuple(options[taken[group]][0] for options, group in pieces)
            choices.append(choice if len(set(choice)) > 1 else choice[:1])
        prints = [
            site.pool.footprint(choice, sizes, site.accumulates)
            for (site, sizes), choice in zip(self.calls, choices)
        ]
        levels = [*map(sum, zip(self.beside, self.layout.levels(prints)))]
        peak, versions = max(levels[self._now() :]), [p.version for p in self.layout.pools]
        return Allotment(
            self.layout,
            self.sample,
            choices,
            prints,
            levels,
            peak,
            allowed,
            limit,
            self.inductor,
            versions,
        )

    def _now(self) -> int:
        return self.layout.places[Stretch(len(self._done), "forward")]

    def _moments(self, forms: Sequence[Form]) -> tuple[list[list[Calls]], list[int]]:
        """Each piece of each call has a moment in its forward and one in its backward."""
        layout, beside, starts = self.layout, list[int](), list[int]()
        for (call, part), size in zip(layout.stretches, self.beside):
            starts.append(len(beside))
            own = [pair[part == "backward"] for pair in forms[call].beside]
            own = [0] if part == "after" else own[:: -1 if part == "backward" else 1]
            beside += [size + more for more in own]
        starts.append(len(beside))
        shared: dict[Hashable, Calls] = {}
        groups = []
        for call, (form, (site, sizes)) in enumerate(zip(forms, self.calls)):
            key = (site.pool, sizes) if site.is_hooked and call in self._open() else call
            groups.append([
                shared.setdefault((key, piece), Calls([own for _, own in options]))
                for piece, options in enumerate(form.options)
            ])  # fmt: skip
            first, end = layout.spans[call]
            for moment in range(starts[first], starts[end]):
                beside[moment] += form.held_beside
            for group in groups[call]:
                group.count += 1
                group.hold(starts[first], starts[end])
        for (call, part), start, end in zip(layout.stretches, starts, starts[1:]):
            for piece, group in enumerate(groups[call] if part != "after" else ()):
                if part == "backward":
                    group.backwards.add(end - 1 - piece)
                    group.hold(start, end - 1 - piece)
                else:
                    group.forwards.add(start + piece)
                    group.hold(start + piece + 1, end)
        now = starts[self._now()]
        return groups, [_PAST] * now + beside[now:]

    def of_pool(self, pool: Pool) -> list[int]:
        return [call for call, (site, _) in enumerate(self.calls) if site.pool is pool]

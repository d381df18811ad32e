"""What earlier steps have shown: the order of their calls, and the memory beside those calls.

That memory is all that the calls' own timelines leave out: gradients of other calls, eager code,
and the buffers of DDP and FSDP. It does not depend on the plans, so it carries over to other ones.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fxgraft.backend.step.pool import Pool
from fxgraft.backend.step.variants import Footprint
from fxgraft.backend.symbols import Numbers
from fxgraft.graph.lifetimes import add_up

_MOST_SAMPLES = 512


class Stretch(NamedTuple):
    """A part of a step. A backward's lasts until the next call, since nothing tells its end."""

    call: int
    part: Literal["forward", "after", "repeat", "backward"]


class Site(NamedTuple):
    """One call."""

    pool: Pool
    accumulates: bool
    is_hooked: bool = False
    """Whether hooks take what it saves, as a checkpoint's do."""


@dataclass(frozen=True)
class Layout:
    sites: tuple[Site, ...]
    stretches: tuple[Stretch, ...]

    @classmethod
    def alone(cls, site: Site) -> Layout:
        parts: Any = ("forward", "after", "backward") if site.pool.trains else ("forward",)
        return cls((site,), tuple(Stretch(0, part) for part in parts))

    @functools.cached_property
    def places(self) -> dict[Stretch, int]:
        return {stretch: index for index, stretch in enumerate(self.stretches)}

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        """For each call, the first stretch during which it holds memory, and the end of those."""
        found = []
        for call, site in enumerate(self.sites):
            saves = self.places.get(Stretch(call, "repeat" if site.is_hooked else "forward"))
            end = self.places.get(Stretch(call, "backward"))
            found.append((0, 0) if saves is None or end is None else (saves + 1, end))
        return found

    @functools.cached_property
    def pools(self) -> list[Pool]:
        return list(dict.fromkeys(site.pool for site in self.sites))

    def waiting(self, prints: Sequence[Footprint]) -> list[int]:
        """For each stretch, what the calls hold for their backwards."""
        spans = zip(prints, self.spans)
        return add_up(((p.held, a, b - 1) for p, (a, b) in spans if a < b), len(self.stretches))

    def levels(self, prints: Sequence[Footprint]) -> list[int]:
        """For each stretch, the peak of what all the calls hold."""
        own = (own_bytes(prints[call], part) for call, part in self.stretches)
        return [*map(sum, zip(self.waiting(prints), own))]


def own_bytes(footprint: Footprint, part: str) -> int:
    return 0 if part == "after" else footprint.backward if part == "backward" else footprint.forward


@dataclass
class Sample:
    """The steps whose first call had one set of sizes."""

    sizes: list[Numbers]
    """Those of each call."""
    beside: list[int]
    """For each stretch, the most that has been seen."""
    at_start: list[int]
    """The same as each call begins."""
    before: int = 0
    """What the step has allocated by its first call."""


@dataclass(eq=False)
class Record:
    layout: Layout
    samples: dict[Numbers, Sample] = field(default_factory=dict)
    plans: dict[Numbers, Any] = field(default_factory=dict)
    idle: int = 0
    """The steps since one went this way."""

    def add(self, new: Sample) -> Sample:
        if (old := self.samples.get(first := new.sizes[0])) is None:
            if len(self.samples) >= _MOST_SAMPLES:
                del self.samples[next(iter(self.samples))]
            self.plans.pop(first, None)
            return self.samples.setdefault(first, new)
        beside = [*map(max, old.beside, new.beside)]
        if (beside, new.sizes) != (old.beside, old.sizes) or new.before > old.before:
            self.plans.pop(first, None)
        old.sizes, old.beside, old.at_start = new.sizes, beside, new.at_start
        old.before = max(old.before, new.before)
        return old

    def keep(self, plan: Any) -> None:
        if len(self.plans) >= _MOST_SAMPLES:
            self.plans.clear()
        self.plans[plan.sample.sizes[0]] = plan

    def expect(self, first: Numbers) -> tuple[Sample, float]:
        """At these sizes of the first call, with the share of its figures that is surely reached.

        Memory is convex in the sizes, so the line between two samples lies above it.
        """
        if first in self.samples:
            return self.samples[first], 1.0
        if not self.samples:
            return Sample([first], [0] * len(self.layout.stretches), [0]), 1.0
        pool = self.layout.sites[0].pool
        known = sorted(self.samples, key=pool.scale)
        scales, scale = [*map(pool.scale, known)], pool.scale(first)
        above = bisect.bisect_left(scales, scale)
        low, high = (0, -1) if above == len(known) else (max(0, above - 1), above)
        near, far = self.samples[known[high]], self.samples[known[low]]
        span, growth = scales[high] - scales[low], scale / scales[high]

        def line(at_near: int, at_far: int) -> int:
            if span and (growth <= 1 or scales[low] < 0.9 * scales[high]):
                slope = (at_near - at_far) / span
                return int(
                    at_near + (scale - scales[high]) * (max(0, slope) if growth > 1 else slope)
                )
            return max(0, int(at_near * max(1, growth)))

        sizes = [first, *(_carried(each, known[high], first) for each in near.sizes[1:])]
        beside, at_start = (
            map(line, near.beside, far.beside),
            map(line, near.at_start, far.at_start),
        )
        sure = 1.0 if span else min(growth, 1 / growth)
        return Sample(sizes, [*beside], [*at_start], line(near.before, far.before)), sure


def _carried(sizes: Numbers, old: Numbers, new: Numbers) -> Numbers:
    """A later call's sizes, given that the first call's have changed. It is checked at the call."""
    changed = {a: b for a, b in zip(old, new) if a != b and a > 1}

    def carry(size: int) -> int:
        factors = (factor for factor in sorted(changed, reverse=True) if size % factor == 0)
        return next((size // factor * changed[factor] for factor in factors), size)

    return tuple(map(carry, sizes))

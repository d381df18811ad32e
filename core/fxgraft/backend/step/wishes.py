"""Says which graphs of a step should get another plan, and for how much room.

A few plans are enough: some calls at one plan and the rest at the next reach any peak between.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from fxgraft.backend.step.forecast import Allotment, Forecast
from fxgraft.backend.step.pool import Pool
from fxgraft.backend.step.prospects import in_parts, may_shrink, parts_needed
from fxgraft.backend.step.records import own_bytes
from fxgraft.backend.step.variants import Footprint
from fxgraft.backend.symbols import Numbers
from fxgraft.host.plans import Room

_WELL_USED = 0.7
_TRIFLE = 0.01
"""Of the budget, the share below which a difference is not worth a compile."""
_OF_ITS_OWN_PEAK = 0.1
"""Graphs peak at different times, so that counts for less than what they hold."""


class Wish(NamedTuple):
    room: Room
    key: Hashable
    """Each is granted once."""


def wishes(forecast: Forecast, plan: Allotment) -> dict[Pool, Wish]:
    """The graph with the most to gain comes first."""
    pools = [pool for pool in forecast.layout.pools if pool.may_grow]
    gains = {pool: _gain(forecast, plan, pool) for pool in pools}
    waiting = sum(gain for pool, gain in gains.items() if _is_provisional(pool))
    found = {}
    for pool in sorted(pools, key=lambda pool: -gains[pool]):
        sizes = max((plan.sample.sizes[call] for call in forecast.of_pool(pool)), key=pool.scale)
        others = waiting - gains[pool] * _is_provisional(pool)
        room = _room(forecast, plan, pool, others / max(1, others + gains[pool]))
        for name, wanted in _wanted(forecast, plan, pool, sizes, room):
            key = (name, sizes, int(8 * math.log(1 + plan.allowed)), wanted.repeats)
            if key not in pool.tried:
                found[pool] = Wish(wanted, key)
                break
    return found


def _wanted(
    forecast: Forecast, plan: Allotment, pool: Pool, sizes: Numbers, room: Room
) -> Iterator[tuple[str, Room]]:
    calls, own = forecast.of_pool(pool), pool.inductors(sizes)
    plain = room._replace(allowed=max(room.allowed or 0, _figure(own, room)))
    lacks_plain = not any(variant.is_plain for variant in pool.usable(sizes))
    if not pool.suited(sizes):
        yield "suited", room
    if plan.peak > plan.allowed:
        is_alone = len(forecast.layout.pools) == 1
        matters = is_alone or _figure(own, room) > _TRIFLE * plan.peak
        if matters and may_shrink(pool, sizes, room):
            yield "smaller", room if is_alone else room._replace(allowed=0)
        if matters and (way := in_parts(pool, sizes, room)):
            yield f"{way.parts} parts {way.is_within}", way
    elif any(plan.prints[call].seconds for call in calls):
        is_idle = plan.peak < _WELL_USED * plan.allowed
        if forecast.plain_peak <= plan.allowed:
            yield from [("plain", plain)] * lacks_plain
        elif _is_provisional(pool) or (is_idle and pool.scale(sizes) in pool.seen):
            parted = next((v for call in calls for v in plan.choices[call] if v.parts), None)
            if _figure(own, room) > _TRIFLE * plan.allowed or is_idle:
                yield from [("faster", room)] * (not parted or _is_provisional(pool))
            if parted and _is_provisional(pool, of_parts=True) and room.allowed:
                fewer = room._replace(is_within=parted.is_within)
                yield "fewer parts", fewer._replace(parts=parts_needed(pool, sizes, room))
            is_idle &= not parted  # what has no parts does not fit
            if is_idle and (len(calls) > 1 or plan.choices[calls[0]][0].trial.parts):
                yield from [("plain", plain)] * lacks_plain
            elif is_idle and sizes:
                yield "exact", room._replace(is_exact=True)
    if pool.wants_plain and plan.allowed and not any(v.is_plain for v in pool.variants):
        yield "plain", plain


def _is_provisional(pool: Pool, *, of_parts: bool = False) -> bool:
    """Whether it has only the smallest plan, which it took before anything was known."""
    return all(
        not variant.trial.goal.allowed for variant in pool.variants if variant.parts or not of_parts
    )


def _figure(own: Footprint, room: Room) -> int:
    return room.figure(own.peak, own.held)


def _gain(forecast: Forecast, plan: Allotment, pool: Pool) -> float:
    """The room that it could use."""
    calls = forecast.of_pool(pool)
    pairs = [(pool.inductors(plan.sample.sizes[call]), plan.prints[call]) for call in calls]
    waits = (a < b for a, b in map(forecast.layout.spans.__getitem__, calls))
    held = sum((most.held - now.held) * is_held for (most, now), is_held in zip(pairs, waits))
    peak = max(most.peak - now.peak for most, now in pairs)
    return max(0, held + _OF_ITS_OWN_PEAK * peak)


def _room(forecast: Forecast, plan: Allotment, pool: Pool, for_others: float) -> Room:
    """What the rest of the step leaves, less the share ``for_others`` of what is spare."""
    layout, calls = forecast.layout, set(forecast.of_pool(pool))
    nothing = Footprint(0, 0, 0)
    without = layout.levels([nothing if c in calls else p for c, p in enumerate(plan.prints)])
    others = [*map(sum, zip(without, forecast.beside))]
    counts = layout.waiting([nothing._replace(held=c in calls) for c in range(len(plan.prints))])
    is_own = [c in calls and bool(own_bytes(plan.prints[c], part)) for c, part in layout.stretches]
    moments = [*zip(others, counts, is_own)]
    repeats = max((count for _, count, own in moments if own), default=0)
    base = max((size for size, count, own in moments if own and count == repeats), default=0)
    beside = max((size - base for size, count, _ in moments if count > repeats), default=0)
    allowed = plan.allowed - base - int(max(0, plan.allowed - plan.peak) * for_others)
    beside *= beside > _TRIFLE * plan.peak
    return Room(_coarse(max(0, allowed)) if plan.allowed else 0, repeats, -_coarse(-beside))


def _coarse(size: int) -> int:
    """Rounded down, so that a few bytes of difference do not miss the cache."""
    shift = max(0, size.bit_length() - 8)
    return size >> shift << shift

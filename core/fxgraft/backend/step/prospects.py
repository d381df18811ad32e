"""Says whether another compile of a graph promises a smaller plan, and in how many parts."""

from __future__ import annotations

import math

from fxgraft.answers import Budget
from fxgraft.backend.step.pool import Pool
from fxgraft.backend.step.variants import Variant
from fxgraft.backend.symbols import Numbers
from fxgraft.host.plans import Room

_MOST_PARTS, _MANY_PIECES, _WORTH_PARTS = 256, 8, 2 << 20
_MOST_TRIES = 3
_PART_OF_THE_ROOM = 1.3
"""One part, as Inductor would run it, is to leave some room for what is beside it."""
_OTHER_SCALE = 2
"""At this many times more or less work than planned, other offers may serve better."""


def may_shrink(pool: Pool, sizes: Numbers, room: Room) -> bool:
    """Whether a plan made for these sizes and this room may be smaller than any so far."""

    def is_as_good(variant: Variant) -> bool:
        goal, growth = variant.trial.goal, pool.growth(variant, sizes)
        is_near = growth <= _OTHER_SCALE and (growth >= 1 / _OTHER_SCALE or not pool.budget.share)
        ratio = (1 + room.repeats) / (1 + goal.repeats)
        is_alike = ratio == 1 or (pool.budget == Budget() and 1 / 2 <= ratio <= 2)
        own = pool.footprint((variant,), sizes, False)
        knows_gap = 2 * goal.beside >= room.beside or own.held + room.beside <= own.peak
        return (variant.is_least or bool(variant.parts)) and is_near and is_alike and knows_gap

    return not any(map(is_as_good, pool.usable(sizes)))


def parts_for(pool: Pool, sizes: Numbers, room: Room) -> int:
    """How many parts to try for independent rows, or 0 if that promises little."""
    if pool.has_no_parts or not pool.may_grow:
        return 0
    prints = {v: pool.footprint((v,), sizes, False) for v in pool.usable(sizes)}
    peaks = {v: own.peak + room.repeats * own.held for v, own in prints.items()}
    best = min(peaks, key=peaks.__getitem__)
    fixed = pool.gradient_bytes() + room.repeats * prints[best].held
    fixed += prints[best].held * (len(best.trial.parts) > _MANY_PIECES)
    if peaks[best] - fixed < max(_WORTH_PARTS, peaks[best] / 3):
        return 0
    tried = [v for v in prints if v.parts and pool.growth(v, sizes) <= _OTHER_SCALE]
    if not room.allowed:
        return 0 if tried else _MOST_PARTS
    if tried:  # more parts may help if it has taken all that it was allowed
        is_held_back = best.parts >= pool.most_parts and len(tried) < _MOST_TRIES
        return 2 * best.parts if is_held_back and best in tried else 0
    return parts_within(pool, sizes, room.allowed)


def parts_within(pool: Pool, sizes: Numbers, allowed: int) -> int:
    needed = _PART_OF_THE_ROOM * pool.inductors(sizes).peak / allowed
    return min(_MOST_PARTS, 2 ** max(1, math.ceil(math.log2(needed))))

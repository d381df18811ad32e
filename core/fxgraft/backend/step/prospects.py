"""Says whether another compile of a graph promises a smaller plan, and in how many parts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from fxgraft.answers import Budget
from fxgraft.backend.step.pool import Pool
from fxgraft.backend.step.variants import Footprint, Variant
from fxgraft.backend.symbols import Numbers
from fxgraft.host.plans import Room
from fxgraft.planner.judging import Trial

MOST_PARTS, _MANY_PIECES, _WORTH_PARTS = 256, 8, 2 << 20
DEEP = 4
"""With this many like layers or blocks, what each holds for its backward counts the most."""
_WORTH_WITHIN, _WORTH_APART = 1 / 10, 1 / 3
"""The share of the peak that parts must stand to save."""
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


def in_parts(pool: Pool, sizes: Numbers, room: Room) -> Room | None:
    """The room with the parts to try for independent rows, unless those promise little."""
    if not pool.may_grow:
        return None
    prints = {v: pool.footprint((v,), sizes, False) for v in pool.usable(sizes)}
    peaks = {v: own.peak + room.repeats * own.held for v, own in prints.items()}
    best = min(peaks, key=peaks.__getitem__)
    for asked in ways(room, [v.trial for v in prints if not v.parts], best.parts > 0):
        is_open = pool.most_parts.get(asked.way, 1) > 0
        if not (is_open and promises(asked, best.trial, prints[best], pool.gradient_bytes())):
            continue
        tried = [v for v in prints if v.is_of(asked) and pool.growth(v, sizes) <= _OTHER_SCALE]
        if not tried:
            return asked._replace(parts=parts_needed(pool, sizes, asked))
        # More parts may help if it has taken all that it was allowed.
        is_held_back = best in tried and best.parts >= pool.most_parts.get(asked.way, 0)
        if room.allowed and is_held_back and len(tried) < _MOST_TRIES:
            return asked._replace(parts=2 * best.parts)
    return None


def ways(room: Room, ordinary: Sequence[Trial], has_parts: bool) -> list[Room]:
    """In the order to try them. Parts within a graph that is not cut rarely beat others."""
    within = room._replace(is_within=True)
    counts = (
        n for t in ordinary for n in (1 + t.goal.repeats, *Counter(map(id, t.parts)).values())
    )
    if max(counts, default=0) >= DEEP:
        return [within, room]
    return [room, within] if any(trial.parts for trial in ordinary) or not has_parts else [room]


def promises(asked: Room, trial: Trial, own: Footprint, gradients: int) -> bool:
    """Whether enough of this plan's peak is in values that parts might split."""
    peak = own.peak + asked.repeats * own.held
    if not asked.is_within:
        gain = own.peak - gradients - own.held * (len(trial.parts) > _MANY_PIECES)
        return gain >= max(_WORTH_PARTS, _WORTH_APART * peak)
    gain = own.peak - max(gradients, own.held)
    return gain >= _WORTH_PARTS and (
        peak - gain < (asked.allowed or 0) or gain >= _WORTH_WITHIN * peak
    )


def parts_needed(pool: Pool, sizes: Numbers, room: Room) -> int:
    if not room.allowed:
        return MOST_PARTS
    needed = _PART_OF_THE_ROOM * pool.inductors(sizes).peak / room.allowed
    return min(MOST_PARTS, 2 ** max(1, math.ceil(math.log2(needed))))

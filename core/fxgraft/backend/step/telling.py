"""The remarks on a whole step: its plan, and what holds its memory if it is too large."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from fxgraft.answers import Budget
from fxgraft.backend.step.forecast import Allotment, Allowance
from fxgraft.graph import Timeline
from fxgraft.host.plans import together
from fxgraft.planner import wording

SMALL = 1 << 20
"""A step of several parts that takes less than this under Inductor is not held to a share."""
_REMEMBERED = 4096


def conclude(plan: Allotment) -> None:
    """Once the step's plans are compiled, one remark takes the place of each graph's own."""
    layout, first = plan.layout, plan.layout.pools[0]
    if not (drafts := sum(pool.drafts for pool in layout.pools)):
        return
    count, is_as_drafted = len(layout.sites), plan.choices == [(first.variants[-1],)]
    stands = drafts == 1 and is_as_drafted and first.is_whole
    for pool in layout.pools:
        pool.drafts = 0
        pool.compiler.settle_drafts(keep=stands)
    if not stands:
        calls = zip(layout.sites, plan.choices, plan.sample.sizes)
        done = together([site.pool.plan(choice, sizes) for site, choice, sizes in calls])
        subject = f"this step of {count} calls for a" if count > 1 else "this step for a"
        words = wording.applied(subject, done, max(plan.levels), plan.inductor, plan.limit)
        first.compiler.say(words, [variant for choice in plan.choices for variant in choice])


def alarm(plan: Allotment, levels: Sequence[int], allowance: Allowance, may_fit: bool) -> None:
    """``levels`` has each stretch's peak. ``may_fit`` says that later steps will take less."""
    layout, sample, peak = plan.layout, plan.sample, max(levels)
    said = layout.pools[0].needs
    budget, is_whole = allowance.budget, len(layout.sites) == 1 and layout.pools[0].is_whole
    if not 0 < plan.limit < peak or peak <= said.get(sample.sizes[0], 0):
        return
    if budget.share and plan.inductor < SMALL and not is_whole:
        return
    if len(said) >= _REMEMBERED:
        said.clear()
    said[sample.sizes[0]], place = peak, levels.index(peak)
    call, part = layout.stretches[place]
    site, variant = layout.sites[call], plan.choices[call][0]
    at = site.pool.at(variant, sample.sizes[call])
    own = _during(variant.halves.step(site.accumulates), part)
    rest = peak - own.peak(at)
    if rest < 0 or len(plan.choices[call]) > 1:  # that timeline is not what ran
        own, rest = Timeline([], []), peak
    saved = layout.waiting(plan.prints)[place] - plan.prints[call].held * (part == "after")
    done = (layout.sites[c] for c, p in layout.stretches[:place] if p == "backward")
    gradients = sum(each.pool.gradient_bytes() for each in done if not each.accumulates)
    beside = {}
    for what, size in (
        ("that the step's graphs have saved", saved + (0 if own.steps else plan.prints[call].held)),
        ("of gradients", gradients),
        (f"in eager code near the graph at {site.pool.compiler.source}", rest),
    ):
        beside[what] = max(0, min(size, rest))
        rest -= beside[what]
    is_total = plan.limit == allowance._replace(budget=Budget()).of(0, sample.before)
    limit = plan.limit
    if is_total:
        assert allowance.total is not None
        beside[wording.OLDER], limit = allowance.held - sample.before, allowance.total
    words = wording.exceeded(own, limit, at, beside, may_fit=may_fit)
    if (obstacle := site.pool.compiler.obstacle) and not may_fit:
        where = f" ({obstacle.source})" if obstacle.source else ""
        message = f"{words.message}. And {obstacle.message}{where}"
        words = words._replace(message=message, data=words.data | obstacle.data)
    source = words.source if is_whole else layout.pools[0].compiler.source
    layout.pools[0].compiler.say(
        words._replace(source=source, data=words.data | {"total": is_total})
    )


def _during(step: Timeline, part: str) -> Timeline:
    """The call's timeline, less what is not alive during this part."""
    start = len(step.steps) if step.backward_starts is None else step.backward_starts
    first, last = (start, len(step.steps)) if part == "backward" else (0, start - 1)
    if part == "after":
        first, last = start, start - 1
    inside = [
        dataclasses.replace(a, first=max(min(first, last), a.first), last=min(last, a.last))
        for a in step.allocations
        if a.first <= last and a.last >= first
    ]
    return dataclasses.replace(step, allocations=inside)

"""Holds each compile's generated code against the budget, and says what to compile next.

The model is for searching. What counts is the timeline that is read off the code. Where that
exceeds the model's, the excess is put down to the kernels around it, and the search runs again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fxgraft.answers import Budget
from fxgraft.graph import Timeline
from fxgraft.graph.lifetimes import Sizes
from fxgraft.host.plans import Goal
from fxgraft.host.state import State
from fxgraft.inductor.learned_sizes import is_learned

MOST_PLANS = 3
_HEADROOM, _HEADROOM_OF_A_SHARE = 1.25, 1.05
"""Sizes that vary get a plan that serves their neighbours too, so that few plans are compiled."""
_WORTH_ANOTHER_PLAN = 1.1


def step_of(timelines: Mapping[str, Timeline], *, holds_results: bool = True) -> Timeline | None:
    """That of a forward and its backward, or of a graph that has none."""
    if timelines.keys() >= {"forward", "backward"}:
        return timelines["forward"].then(timelines["backward"], holds_results=holds_results)
    return timelines.get("inference")


class Limits:
    """What a budget allows at any sizes, given the timelines of Inductor's own code."""

    def __init__(self, budget: Budget, inductor: Mapping[str, Timeline], beside: int = 0) -> None:
        """``beside`` are bytes that the step takes too. A share counts them on neither side."""
        self.budget, self.beside = budget, beside if budget.bytes else 0
        self.step = step_of(inductor)
        # A share must also hold for a caller who drops the results before the backward.
        self.lean = step_of(inductor, holds_results=False)

    def inductor(self, at: Sizes | None = None) -> int | None:
        return None if self.lean is None else self.lean.peak(at)

    def allowed(self, at: Sizes | None = None) -> int | None:
        """0 asks for the smallest plan. None is a share of a peak that is not known."""
        if self.budget.share is None:
            return max(1, self.budget.bytes - self.beside) if self.budget.bytes else 0
        inductor = self.inductor(at)
        return None if inductor is None else max(1, int(self.budget.share * inductor))

    def ceiling(self, at: Sizes | None = None) -> float:
        return float("inf") if self.step is None else self.step.peak(at)


@dataclass
class Trial:
    """One compile of a graph."""

    goal: Goal
    state: State
    step: Timeline | None
    """That of its code, or the plan's own if none was recorded."""
    kept: Any
    """What the compiler needs to go on with it."""

    def peak(self, at: Sizes | None = None) -> int:
        return 0 if self.step is None else self.step.peak(at)

    def fits(self, limits: Limits, at: Sizes | None = None) -> bool:
        """Only room that a pass has asked for may take it above Inductor's peak."""
        peak = self.peak(at)
        is_modest = self.state.lends_room or peak <= limits.ceiling(at)
        return is_modest and peak <= (limits.allowed(at) or 0)


def best_trial(goal: Goal, limits: Limits, compile_for: Callable[[Goal], Trial]) -> Trial:
    """The first that fits, or else the smallest."""
    trials = [compile_for(goal)]
    while limits.step and (trial := trials[-1]).step and trial.step.is_recorded:
        if trial.fits(limits):
            return trial
        if (following := _next_goal(trials, limits)) is None:
            break
        trials.append(compile_for(following))
    return min(trials, key=lambda trial: (trial.peak(), trial.goal.plans))


def first_goal(plugin: str, limits: Limits, *, smallest: bool = False) -> Goal:
    """Nothing is known of a size that data decides, so only the smallest plan is safe with one."""
    budget, own = limits.budget, limits.step
    if own is None:
        return Goal(plugin, budget, allowed=limits.allowed())
    allowed = 0 if smallest or any(map(is_learned, own.sizes)) else limits.allowed() or 0
    headroom = 1 if not own.sizes else _HEADROOM if budget.bytes else _HEADROOM_OF_A_SHARE
    aim = min(own.peak(), int(allowed / headroom))
    plans = own.peak() > allowed
    return Goal(plugin, budget, limits.inductor(), allowed, aim, plans, workspaces(own))


def workspaces(step: Timeline) -> dict[str, int]:
    return {a.name: a.size for a in step.allocations if a.role == "scratch" and a.name}


def _next_goal(trials: list[Trial], limits: Limits) -> Goal | None:
    last, planned = trials[-1], [trial for trial in trials if trial.goal.plans]
    if not planned:
        return replace(last.goal, plans=True)
    plan, expected = last.state.plan, last.state.timelines.get("planned")
    may_help = plan and (not plan.is_smallest or last.peak() > _WORTH_ANOTHER_PLAN * plan.peak)
    if may_help and expected and last.step and len(planned) < MOST_PLANS:
        excess = dict(sorted(_excess(expected, last.step), key=lambda item: item[1]))  # the largest
        return replace(last.goal, unseen=dict(Counter(last.goal.unseen) + Counter(excess)))
    if plan and not plan.is_smallest and len(planned) == MOST_PLANS:
        return replace(last.goal, aim=0)
    is_worse = min(map(Trial.peak, trials)) > limits.ceiling() or plan is None
    return replace(last.goal, plans=False) if is_worse and len(planned) == len(trials) else None


def _excess(expected: Timeline, actual: Timeline) -> Iterator[tuple[str, int]]:
    """By how much each kernel of the model fell short.

    The library calls that both have cut the step into stretches, which are compared by their peaks.
    """
    shared = set(_places(expected)) & set(_places(actual))
    found = dict(_stretches(actual, shared))
    for end, (names, peak) in _stretches(expected, shared):
        if (more := found[end][1] - peak) > 0:
            yield from ((name, more) for name in names)


def _places(timeline: Timeline) -> Iterator[tuple[bool, str]]:
    start = len(timeline.steps) if timeline.backward_starts is None else timeline.backward_starts
    last = len(timeline.steps) - 1
    for step, name in enumerate(timeline.steps):
        yield step >= start, "" if name == "output" and step < last else name


def _stretches(
    timeline: Timeline, cuts: set[tuple[bool, str]]
) -> Iterator[tuple[Any, tuple[list[str], int]]]:
    """Each cut, and the kernels just before it: their names and their peak."""
    names: list[str] = []
    peak = 0
    for place, live in zip(_places(timeline), timeline.live()):
        if place in cuts and place[1]:
            yield (place, "before"), (names, peak)
            yield (place, "at"), ([place[1]], live)
            names, peak = [], 0
        else:
            names, peak = [*names, place[1]], max(peak, live)

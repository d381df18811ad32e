"""Holds each compile's generated code against the budget, and says what to compile next.

The model is for searching. What counts is the timeline that is read off the code. Where that
exceeds the model's, the excess is put down to the kernels around it, and the search runs again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxgraft.graph import Timeline
from fxgraft.graph.lifetimes import Sizes
from fxgraft.host.plans import Goal, Room
from fxgraft.host.state import State
from fxgraft.inductor.learned_sizes import is_learned

MOST_PLANS = 3
_HEADROOM, _HEADROOM_OF_A_SHARE = 1.25, 1.05
"""Sizes that vary get a plan that serves their neighbours too, so that few plans are compiled."""
_WORTH_ANOTHER_PLAN = 1.1


def step_of(timelines: Mapping[str, Timeline], **how: bool) -> Timeline | None:
    """That of a forward and its backward, or of a graph that has none."""
    if timelines.keys() >= {"forward", "backward"}:
        return timelines["forward"].then(timelines["backward"], **how)
    return timelines.get("inference")


class Limits:
    """The timelines of Inductor's own code, whose peak no plan may exceed."""

    def __init__(self, inductor: Mapping[str, Timeline]) -> None:
        self.timelines, self.step = inductor, step_of(inductor)
        # A share must also hold for a caller who drops the results before the backward.
        self.lean = step_of(inductor, holds_results=False)

    def inductor(self, at: Sizes | None = None) -> int | None:
        return None if self.lean is None else self.lean.peak(at)

    def ceiling(self, goal: Goal, at: Sizes | None = None) -> float:
        return math.inf if self.step is None else _figure(self.step, goal, at)


def _figure(step: Timeline, goal: Goal, at: Sizes | None) -> int:
    return goal.figure(step.peak(at), step.held(at) if goal.repeats or goal.beside else 0)


@dataclass
class Trial:
    """One compile of a graph."""

    goal: Goal
    state: State
    step: Timeline | None
    """That of its code, or the plan's own if none was recorded."""
    kept: Any
    """What the compiler needs to go on with it."""
    parts: Sequence[Trial] = ()
    """That of each call of a piece, if the graph is cut."""

    def peak(self, at: Sizes | None = None) -> int:
        return 0 if self.step is None else _figure(self.step, self.goal, at)

    def is_modest(self, limits: Limits, at: Sizes | None = None) -> bool:
        """Only room that a pass has asked for may take it above Inductor's peak."""
        return self.state.lends_room or self.peak(at) <= limits.ceiling(self.goal, at)

    def fits(self, limits: Limits) -> bool:
        return self.is_modest(limits) and self.peak() <= (self.goal.allowed or 0)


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


def first_goal(asked: Goal, limits: Limits, room: Room) -> Goal:
    """Nothing is known of a size that data decides, so only the smallest plan is safe with one."""
    goal = Goal(asked.plugin, asked.budget, None, room.allowed)
    if (own := limits.step) is None:
        return goal
    goal = replace(goal, repeats=room.repeats * bool(own.backward_starts), beside=room.beside)
    allowed = 0 if any(map(is_learned, own.sizes)) else room.allowed or 0
    headroom = _HEADROOM_OF_A_SHARE if asked.budget.share else _HEADROOM
    ceiling = int(limits.ceiling(goal))
    aim = min(ceiling, allowed if room.is_exact or not own.sizes else int(allowed / headroom))
    inductor = goal.figure(limits.inductor() or 0, own.held())
    goal = replace(goal, inductor=inductor, allowed=allowed, aim=aim)
    return replace(goal, plans=ceiling > allowed, unseen=workspaces(own))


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
    is_worse = min(map(Trial.peak, trials)) > limits.ceiling(last.goal) or plan is None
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

"""Fits a graph that is cut into a budget: each kind of piece gets one plan for all its calls."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from fxgraft.backend.pieces.cutting import Cutting
from fxgraft.backend.pieces.facts import example
from fxgraft.backend.pieces.kinds import Kind, calling, chain_of, with_kinds
from fxgraft.backend.trials import Trials
from fxgraft.graph import guess_size
from fxgraft.host.host import Host
from fxgraft.host.plans import Goal, Rung, together
from fxgraft.host.state import State
from fxgraft.planner import chains
from fxgraft.planner.allotting import allot, levels_of
from fxgraft.planner.judging import MOST_PLANS, Limits, Trial, step_of, workspaces

_SPARED = 0.75
"""Of the bytes between pieces, the share that a plan for the whole graph might not save."""
_THIN = 0.25
"""If those bytes are this share of Inductor's peak, they are most of a small plan's."""
_SAME_PEAK = 1.03
"""The model cannot tell peaks apart that differ by less."""


@dataclass
class Fitted:
    trial: Trial
    limits: Limits
    is_final: bool = True
    """Whether it fits, or is the smallest that was asked for and has little to gain from more."""
    abandon: Callable[[], None] = lambda: None


def fit_pieces(
    cutting: Cutting,
    whole: Trials,
    asked: Goal,
    goal_for: Callable[[Limits], Goal],
    rewritten: Callable[[list[Trials]], list[Trials] | None] = lambda kinds: kinds,
) -> Fitted | None:
    """None if the graph had better be planned whole, or ``rewritten`` has nothing to offer."""

    def work(kinds: list[Kind]) -> Fitted | None:
        fitting = _Fitting(cutting, kinds, whole, asked)
        limits = Limits(chains.joined(fitting.chain, fitting.inductor, as_one=True))
        fitted = fitting.fit(goal_for(limits), limits, rewritten)
        if fitted is None:
            fitting.abandon()
        return fitted

    return with_kinds(whole.compile, cutting, whole.inputs, work)


class _Fitting:
    def __init__(self, cutting: Cutting, kinds: list[Kind], whole: Trials, asked: Goal) -> None:
        self._cutting, self._kinds, self._host = cutting, kinds, whole.compile.host
        self.chain = chain_of(cutting)
        self._trials = [
            Trials(k.compile, k.compile.gm, k.inputs, whole.patches, whole.sizes, _state(k))
            for k in kinds
        ]
        self.inductor = []
        for kind, trials in zip(kinds, self._trials):
            with kind.compiling():
                self.inductor.append(trials.of_inductor(asked.budget.bytes))
        self._trial_of = functools.cache(self._compile)
        self._asked, self._repeats = asked, 0

    def abandon(self) -> None:
        for kind in self._kinds:
            kind.abandon()

    def fit(
        self, goal: Goal, limits: Limits, rewritten: Callable[[list[Trials]], list[Trials] | None]
    ) -> Fitted | None:
        if limits.step is None or goal.aim is None:
            return None
        self._repeats = goal.repeats
        between, allowed = self._bytes_between() * (1 + goal.repeats), goal.allowed or 0
        is_thin = between > _THIN * limits.ceiling(goal)
        if goal.plans and is_thin and between > _SPARED * allowed:
            return None
        if (trials := rewritten(self._trials)) is None:
            return None
        self._trials = trials
        tried = [] if goal.plans else [self._joined(goal, [None] * len(self._kinds))]
        if not (tried and tried[0].fits(limits)):
            tried += self._planned(goal, limits)
        best = tried[-1] if tried[-1].fits(limits) else min(tried, key=Trial.peak)
        if best.step is None:
            return None
        is_near = allowed > 0 and best.peak() - 2 * between <= allowed
        is_worse = is_near or is_thin or not best.is_modest(limits)
        return Fitted(best, limits, best.fits(limits) or not is_worse, self.abandon)

    def _planned(self, goal: Goal, limits: Limits) -> list[Trial]:
        """After each miss, the aim falls by as much as the code has exceeded the estimate."""
        assert goal.aim is not None
        ladders = [*map(self._ladder, range(len(self._kinds)))]
        gradients = chains.gradient_bytes(self.chain, self.inductor)
        groups, beside = chains.calls_of(self.chain, ladders, gradients, goal)
        cheapest = partial(allot, groups, beside)
        plain = max(levels_of(groups, [0] * len(groups), beside))
        least, tried = int(cheapest(0)[1] * _SAME_PEAK), list[Trial]()
        aim = goal.aim and goal.aim + max(0, plain - int(limits.ceiling(goal)))
        while True:
            is_last = aim < least or len(tried) == MOST_PLANS
            rungs, expected = cheapest(least if is_last else aim)
            # After its edits, the last plan of a ladder may still go lower.
            aims = [0 if 0 < r == len(each) - 1 else each[r].aim for each, r in zip(ladders, rungs)]
            tried.append(self._joined(goal, aims))
            if is_last or tried[-1].fits(limits) or tried[-1].step is None:
                return tried
            aim = expected - max(1, tried[-1].peak() - goal.aim)

    def _goal(self, number: int, aim: int | None) -> Goal:
        step, calls = step_of(self.inductor[number]), len(self._kinds[number].pieces)
        assert step is not None
        # What the last piece holds adds to no other's peak.
        repeats = max(calls - 1, self.chain.links[-1].kind != number) + calls * self._repeats
        inductor = step.peak() + repeats * step.held()
        goal = replace(self._asked, inductor=inductor, allowed=aim or 0, aim=aim or 0)
        return replace(goal, plans=aim is not None, unseen=workspaces(step), repeats=repeats)

    def _ladder(self, number: int) -> list[Rung]:
        step = step_of(self.inductor[number])
        assert step is not None
        with self._kinds[number].compiling():
            planned = self._trials[number].ladder(self._goal(number, 0))
        rungs = [Rung(None, step.peaks()[0], step.held(), step.peaks()[1], 0.0), *planned]
        # By the time of its backward, the later pieces have let go of its results.
        lean = step_of(self.inductor[number], holds_results=False) or step
        spent = (step.live()[-1] - lean.live()[-1]) * bool(
            self._kinds[number].compile.handover.outputs
        )
        return [rung._replace(backward=max(0, rung.backward - spent)) for rung in rungs]

    def _compile(self, number: int, aim: int | None) -> Trial:
        with self._kinds[number].compiling():
            return self._trials[number].run(self._goal(number, aim))

    def _joined(self, goal: Goal, aims: Sequence[int | None]) -> Trial:
        parts = [self._trial_of(number, aim) for number, aim in enumerate(aims)]
        state = State(failed=self._host.state.failed)
        state.timelines = chains.joined(self.chain, [part.state.timelines for part in parts])
        calls = [parts[link.kind] for link in self.chain.links]
        if plan := together([call.state.plan for call in calls]):
            state.plan = plan._replace(inductor=goal.inductor or 0, is_smallest=not any(aims))
        state.assumed = {formula for part in parts for formula in part.state.assumed}
        step = step_of(state.timelines)
        kept = _Kept(self._host, self._cutting, self._kinds, parts)
        return Trial(goal, state, step if step and step.is_recorded else None, kept, calls)

    def _bytes_between(self) -> int:
        facts = self._cutting.facts
        handed = {node for piece in self._cutting.pieces[1:] for node in piece.inputs}
        tensors = (example(n) for n in handed - set(facts.inputs) if n in facts.differentiated)
        return sum(guess_size(t.numel()) * t.element_size() for t in tensors if torch.is_tensor(t))


def _state(kind: Kind) -> State:
    return copy.deepcopy(kind.compile.host.state)


class _Kept:
    """As that of one graph's trial."""

    def __init__(
        self, host: Host, cutting: Cutting, kinds: Sequence[Kind], parts: Sequence[Trial]
    ) -> None:
        self._host, self._cutting, self._kinds, self._parts = host, cutting, kinds, parts
        self.compiled = calling(cutting, [(part.kept.compiled, part.state) for part in parts])
        self.is_cached = all(part.kept.is_cached for part in parts)

    def reinstate(self) -> None:
        self._cutting.report(self._host)
        for kind, part in zip(self._kinds, self._parts):
            kind.compile.host.state = part.state
            part.kept.reinstate()
        self._kinds = ()  # they hold the first call's tensors

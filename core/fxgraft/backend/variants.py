"""Gives each call a compiled plan that fits at its sizes, and compiles one where there is none.

A plan's timeline says for which sizes it holds, so Dynamo needs no guard for that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft.backend import tally
from fxgraft.backend.symbols import Symbols
from fxgraft.backend.tally import Figures
from fxgraft.graph.lifetimes import Sizes
from fxgraft.inductor import learned_sizes
from fxgraft.planner import wording
from fxgraft.planner.judging import Limits, Trial

MOST_VARIANTS = 10
_MOST_SIZES = 4096
_OTHER_SCALE = 2
"""At a peak this many times larger or smaller than planned, other offers may serve better."""


@dataclass(eq=False)
class Variant:
    run: Callable[..., Any]
    trial: Trial
    limits: Limits
    symbols: Symbols
    serves: Callable[[Sequence[Any]], bool] = lambda args: True
    """Whether the code is right for a call that Dynamo's guards have let through."""

    @property
    def learns_sizes(self) -> bool:
        step = self.trial.step
        return step is not None and any(map(learned_sizes.is_learned, step.sizes))

    def applied(self, at: Sizes | None = None) -> wording.Words:
        plan, (step, inductor, allowed) = self.trial.state.plan, self._figures(at)
        return wording.applied(plan, step, inductor, allowed, at)

    def exceeded(self, at: Sizes | None = None) -> wording.Words | None:
        step, _, allowed = self._figures(at)
        if not 0 < allowed < step.peak(at):
            return None
        beside = {wording.OF_CUBLAS: self.limits.beside}
        return wording.exceeded(step, self.limits.budget.bytes or allowed, at, beside)

    def _figures(self, at: Sizes | None) -> tuple[Any, int, int]:
        """With no code of Inductor's to go by, the model's estimate of its peak stands in."""
        plan, inductor = self.trial.state.plan, self.limits.inductor(at)
        inductor = plan.inductor if plan and inductor is None else inductor or 0
        allowed = self.limits.allowed(at)
        if allowed is None:
            allowed = int(inductor * (self.limits.budget.share or 0))
        return self.trial.step, inductor, allowed

    def may_be_beaten(self, at: Sizes) -> bool:
        """Whether a plan made for these sizes may be smaller."""
        trial, limits = self.trial, self.limits
        if trial.goal.allowed and trial.fits(limits):
            return True
        if trial.peak() <= limits.ceiling() and trial.peak(at) > limits.ceiling(at):
            return True
        scale = trial.peak(at) / max(1, trial.peak())
        return scale > _OTHER_SCALE or (scale < 1 / _OTHER_SCALE and bool(limits.budget.share))


class Variants:
    """The compiled function of a graph under a budget."""

    def __init__(
        self,
        first: Variant,
        compile_for: Callable[[Sequence[Any], bool], Variant | None],
        say: Callable[[wording.Words], None],
        is_whole: bool,
    ) -> None:
        """``compile_for`` takes a call's arguments, and whether it must give the smallest plan.

        A graph that ``is_whole`` is taken for a step by itself, and held to the budget as such.
        """
        self._variants, self._compile_for, self._say = [first], compile_for, say
        self._is_whole = is_whole
        hints = first.symbols.hints
        self._chosen = {tuple(hints.values()): (first, self._figures(first, hints))}
        self._compiles = 1
        self._largest: Figures | None = None
        """Of the calls so far, if they read sizes out of data."""

    def __call__(self, *args: Any) -> Any:
        first = self._variants[0]
        sizes = tuple(first.symbols.of(args).values())
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return first.run(*args)  # DDP's splitter calls it once while it compiles
        if sizes not in self._chosen:
            if len(self._chosen) >= _MOST_SIZES:
                del self._chosen[next(iter(self._chosen))]
            variant = self._choose(args)
            self._chosen[sizes] = variant, self._figures(variant, at := variant.symbols.of(args))
            if self._is_whole and not variant.learns_sizes and (words := variant.exceeded(at)):
                self._say(words)
        variant, figures = self._chosen[sizes]
        return tally.run(variant.run, args, lambda: self._with_learned_sizes(variant, figures))

    def _figures(self, variant: Variant, at: Sizes) -> Figures:
        assert variant.trial.step is not None
        return Figures(variant.trial.step, variant.limits, at, self._say, self._is_whole)

    def _choose(self, args: Sequence[Any]) -> Variant:
        usable = {v: v.symbols.of(args) for v in self._variants if v.serves(args)}
        fitting = [v for v, at in usable.items() if v.trial.fits(v.limits, at)]
        if fitting and not fitting[0].learns_sizes:
            return min(fitting, key=_work)
        best = min(usable, key=lambda variant: variant.trial.peak(usable[variant]))
        if self._compiles == MOST_VARIANTS or not best.may_be_beaten(usable[best]):
            return best
        self._compiles += 1
        if (new := self._compile_for(args, self._compiles == MOST_VARIANTS)) is None:
            self._compiles = MOST_VARIANTS
            return best
        self._variants.append(new)
        return new if new.trial.peak() <= best.trial.peak(usable[best]) else best

    def _with_learned_sizes(self, variant: Variant, figures: Figures) -> Figures:
        """Those of a graph that reads sizes out of data are known only once it has run."""
        if not (learned := learned_sizes.take()) or not variant.learns_sizes:
            return figures
        found = self._figures(variant, at := {**figures.at, **learned})
        if self._largest is None:
            self._say(variant.applied(at))
        if self._largest is None or max(found.ours) > max(self._largest.ours):
            self._largest = found
            if self._is_whole and (words := variant.exceeded(at)):
                self._say(words)
        return self._largest


def _work(variant: Variant) -> tuple[int, int]:
    """Seconds from other sizes do not compare, but a plan that does less is faster at any."""
    plan = variant.trial.state.plan
    return (0, 0) if plan is None else (1, sum(len(taken.values) for taken in plan.offers))

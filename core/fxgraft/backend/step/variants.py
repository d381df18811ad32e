"""One compiled plan of a captured graph, and the memory that it takes at any sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fxgraft.backend.symbols import Symbols
from fxgraft.graph import Timeline
from fxgraft.graph.lifetimes import Sizes
from fxgraft.host.plans import Room
from fxgraft.inductor import learned_sizes
from fxgraft.planner import chains, wording
from fxgraft.planner.judging import Limits, Trial, step_of

_PER_OFFER = 1e-9


class Footprint(NamedTuple):
    """Of one call: the peak of each half, what it holds in between, and what its plan costs."""

    forward: int
    held: int
    backward: int
    seconds: float = 0.0
    tangents: int = 0

    @property
    def peak(self) -> int:
        return max(self.forward, self.held, self.backward)


class Halves:
    """The timelines of a forward and its backward."""

    def __init__(self, timelines: Mapping[str, Timeline]) -> None:
        self._timelines = timelines
        self.step = functools.cache(self._step)

    def _step(self, accumulates: bool) -> Timeline:
        step = step_of(self._timelines, accumulates=accumulates)
        assert step is not None
        return step

    def footprint(self, at: Sizes, accumulates: bool, seconds: float = 0.0) -> Footprint:
        step, backward = self.step(accumulates), self._timelines.get("backward", Timeline([], []))
        given = (a for a in backward.allocations if a.is_input and a.role == "gradient")
        tangents = sum(backward.bytes_of(allocation, at) for allocation in given)
        first, second = step.peaks(at)
        return Footprint(first, step.held(at), second, seconds, tangents)


@dataclass(eq=False)
class Variant:
    run: Callable[..., Any]
    trial: Trial
    limits: Limits
    symbols: Symbols
    serves: Callable[[Sequence[Any]], bool] = lambda args: True
    """Whether the code is right for a call that Dynamo's guards have let through."""
    parts: int = 0
    """The most parts that it runs any independent rows in."""
    is_within: bool = False
    """As in the ``Room`` that it was compiled for."""
    is_apart: bool = False
    """Whether each part is a piece, so that its pieces are not the other variants'."""

    @functools.cached_property
    def halves(self) -> Halves:
        return Halves(self.trial.state.timelines)

    @functools.cached_property
    def _parts(self) -> dict[int, Halves]:
        return {id(part): Halves(part.state.timelines) for part in self.trial.parts}

    @functools.cached_property
    def learns_sizes(self) -> bool:
        step = self.trial.step
        return step is not None and any(map(learned_sizes.is_learned, step.sizes))

    @functools.cached_property
    def is_least(self) -> bool:
        """Whether the search has gone as low as it can."""
        return not self.trial.fits(self.limits)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it was given all the room that Inductor takes."""
        goal = self.trial.goal
        return (goal.allowed or 0) >= self.limits.ceiling(goal) and not self.parts

    def is_of(self, room: Room) -> bool:
        """Whether it runs parts in the way that this room asks for."""
        return bool(self.parts) and self.is_within == room.is_within

    def suits(self, at: Sizes) -> bool:
        """Not if its plugins would choose otherwise, or it has come to exceed Inductor's peak."""
        is_modest = self.trial.is_modest(self.limits, at) or not self._was_modest
        return is_modest and self.trial.state.suits(at)

    @functools.cached_property
    def _was_modest(self) -> bool:
        return self.trial.is_modest(self.limits)

    def footprint(self, at: Sizes, accumulates: bool, growth: float) -> Footprint:
        """``growth`` is the work at these sizes, as a multiple of that at its own."""
        return self.halves.footprint(at, accumulates, _seconds(self.trial, growth))

    def by_piece(
        self, at: Sizes, accumulates: bool, growth: float
    ) -> tuple[list[Footprint], list[tuple[int, int]]]:
        """Each piece's footprint, and what is beside it and the earlier ones in each half."""
        parts = self.trial.parts
        distinct = {id(part): part for part in parts}
        own = {
            key: self._parts[key].footprint(at, False, _seconds(part, growth))
            for key, part in distinct.items()
        }
        timelines = [part.state.timelines for part in parts]
        peaks = chains.peaks_by_call(self.halves.step(accumulates), timelines, at)
        prints, beside, held = [own[id(part)] for part in parts], [], 0
        for found, (forward, backward) in zip(prints, peaks):
            beside.append((forward - held - found.forward, backward - held - found.backward))
            held += found.held
        return prints, beside

    def applied(self, allowed: int | None, at: Sizes | None = None) -> wording.Words:
        """With no code of Inductor's to go by, the model's estimate of its peak stands in."""
        step, plan, inductor = self.trial.step, self.trial.state.plan, self.limits.inductor(at)
        assert step is not None
        inductor = plan.inductor if plan and inductor is None else inductor or 0
        if allowed is None:
            allowed = int(inductor * (self.trial.goal.budget.share or 0))
        subject = f"this graph for {'a' if step.is_recorded else 'an estimated'}"
        return wording.applied(subject, plan, step.peak(at), inductor, allowed)


def _seconds(trial: Trial, growth: float) -> float:
    """Of two plans that cost nothing, the one that does less comes first."""
    if (plan := trial.state.plan) is None:
        return 0.0
    return plan.seconds * growth + _PER_OFFER * (1 + sum(len(t.values) for t in plan.offers))

"""Compiles one captured graph under a memory budget: as often as it takes for its code to fit."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._functorch import config as functorch_config
from torch.fx import GraphModule

from fxgraft.backend.callers import is_recompile, is_saving
from fxgraft.backend.compiling import Compile
from fxgraft.backend.pieces.cutting import SITE, Cutting
from fxgraft.backend.pieces.fitting import Fitted, fit_pieces
from fxgraft.backend.resizing import compile_later, contained, examples_of
from fxgraft.backend.step import runtime
from fxgraft.backend.step.guessing import Guess
from fxgraft.backend.step.pool import Pool, gradient_bytes
from fxgraft.backend.step.prospects import MOST_PARTS, promises, ways
from fxgraft.backend.step.variants import Halves, Variant
from fxgraft.backend.symbols import Later, Symbols
from fxgraft.backend.trials import Trials
from fxgraft.backend.wrapping import wrap
from fxgraft.graph import Timeline, timeline
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.lifetimes import Sizes
from fxgraft.host.plans import Goal, Room
from fxgraft.inductor.learned_sizes import is_learned
from fxgraft.planner import wording
from fxgraft.planner.judging import Limits, best_trial, first_goal
from fxgraft.planner.wording import Words
from fxgraft.report import Remark

if TYPE_CHECKING:
    from fxgraft.backend.parts.fitting import InParts

_KEPT_REMARKS = 64
GoalFor = Callable[[Limits], Goal]


class Budgeting:
    def __init__(self, whole: Compile, patches: Mapping[str, Any], cutting: Cutting | None) -> None:
        assert whole.host.goal is not None
        self._compile, self._patches, self._cutting = whole, patches, cutting
        self._host, self._asked = whole.host, whole.host.goal
        self.budget, self.source = self._asked.budget, whole.host.source
        self._before = copy.deepcopy(whole.host.state)
        self._settings = functorch_config.get_config_copy()  # type: ignore[attr-defined]
        self._votes: dict[Any, set[int]] = {}
        self._drafts: list[Remark] = []
        self._said = 0
        self.obstacle: Words | None = None

    def run(self, inputs: Sequence[Any]) -> tuple[Any, Callable[..., Any]]:
        """The compiled graph, bare and with all that it needs at run time."""
        gm, examples = self._compile.gm, examples_of(self._compile, inputs)
        guess = Guess(gm, inputs, examples, self.budget, self._host.outputs.has_replaced)
        variant = self._first(inputs, Symbols(examples), guess)
        compiled, step = variant.trial.kept.compiled, variant.trial.step
        if step is None:
            return compiled, variant.run
        self._allowed = guess.allowed
        if not step.is_recorded or is_saving():
            words = variant.applied(guess.allowed(variant.limits.inductor()))
            self.say(words, [variant])
            if 0 < (allowed := words.data["budget_bytes"] or 0) < step.peak():
                self.say(wording.exceeded(step, allowed), [variant])
            return compiled, variant.run
        if not variant.learns_sizes:
            self.draft(variant)
        pool = Pool(variant, self, examples, is_whole=guess.is_whole)
        pool.as_eager = _as_eager(gm)
        pool.is_trifling = guess.is_trifling(variant.limits)
        if is_recompile() and variant.symbols.hints and pool.trains:
            pool.wants_plain, pool.seen = True, (0, pool.seen[1])
        return compiled, partial(runtime.run, pool)

    def later(self, call: Later, room: Room, args: Sequence[Any] | None) -> Variant | None:
        def work(gm: GraphModule) -> Variant | None:
            symbols = Symbols(call.examples)
            trials = self._trials(gm, call.examples, symbols, args)
            goal_for = lambda own: first_goal(self._asked, own, room)  # noqa: E731
            if not room.parts:
                variant = self._chosen(self._fit(trials, goal_for), symbols)
            elif found := self._in_parts(trials, goal_for, room):
                variant = self._chosen(found.fitted, symbols, found)
            else:
                return None
            variant.serves = call.guards()
            step = variant.trial.step
            return variant if step and step.is_recorded else None

        return compile_later(self._compile, call, self._settings, work)

    def _first(self, inputs: Sequence[Any], symbols: Symbols, guess: Guess) -> Variant:
        """A graph that will not be compiled again gets its parts at once."""
        trials = self._trials(self._compile.gm, inputs, symbols, inputs)
        goal_for = lambda own: first_goal(self._asked, own, guess.room(own))  # noqa: E731
        fitted = self._fit(trials, goal_for)
        step, goal, found = fitted.trial.step, fitted.trial.goal, None
        learns = step is not None and any(map(is_learned, step.sizes))
        is_last = step and fitted.limits.step and (learns or is_saving() or self._compile.is_dry)
        room = Room(goal.allowed, goal.repeats, parts=MOST_PARTS)
        for way in ways(room, [fitted.trial], has_parts=True) if is_last else ():
            trial = fitted.trial
            own = Halves(trial.state.timelines).footprint({}, False)
            # With sizes that data decides, the figures are guesses.
            is_promising = (
                not found if learns else promises(way, trial, own, gradient_bytes(inputs))
            )
            if is_promising and not trial.fits(fitted.limits):
                way = way._replace(below=trial.peak())
                work = partial(self._in_parts, trials, goal_for, way, is_last=True)
                if better := contained(self._host, "cannot run this graph in parts", work):
                    fitted.abandon()
                    fitted, found = better.fitted, better
        return self._chosen(fitted, symbols, found)

    def _trials(
        self, gm: GraphModule, inputs: Sequence[Any], symbols: Symbols, real: Sequence[Any] | None
    ) -> Trials:
        sizes, patches = repr(symbols.hints), self._patches
        return Trials(self._compile, gm, inputs, patches, sizes, self._before, self._votes, real)

    def _in_parts(
        self, trials: Trials, goal_for: GoalFor, room: Room, *, is_last: bool = False
    ) -> InParts | None:
        from fxgraft.backend.parts.fitting import Fitting

        if not self._host.implementers("propagate_chunk"):
            return None
        fitting = Fitting(trials, self._cutting, self._asked, goal_for, room, not is_last)
        found = fitting.best()
        self.obstacle = fitting.obstacle or self.obstacle
        return found

    def _fit(self, trials: Trials, goal_for: GoalFor) -> Fitted:
        """Each piece must save what it is handed, so the whole graph may have the smaller plan."""
        cut = self._cutting and fit_pieces(self._cutting, trials, self._asked, goal_for)
        if cut and cut.is_final:
            return cut
        limits = Limits(trials.of_inductor(self.budget.bytes))
        trial = best_trial(goal_for(limits), limits, trials.run)
        if cut and cut.trial.peak() <= trial.peak():
            return dataclasses.replace(cut, limits=limits)
        if cut:
            cut.abandon()
        if self._cutting and limits.step:
            message = "the graph is not cut, since each piece would have to save its inputs"
            self._host.remark(self._cutting.plugin, "declined", message, SITE)
        return Fitted(trial, limits)

    def _chosen(self, fitted: Fitted, symbols: Symbols, parts: InParts | None = None) -> Variant:
        host, trial = self._host, fitted.trial
        trial.kept.reinstate()
        host.state, host.goal = trial.state, trial.goal
        variant = Variant(wrap(trial.kept.compiled, trial.state), trial, fitted.limits, symbols)
        if parts:
            variant.parts = parts.parts
            variant.is_within, variant.is_apart = parts.is_within, parts.is_apart
            for status, message, source, data in parts.words:
                host.remark(self._asked.plugin, status, message, SITE, source=source, data=data)
        return variant

    def draft(self, variant: Variant, at: Sizes | None = None) -> None:
        """A remark on one plan, which stands until the step that it is part of has one."""
        words = variant.applied(self._allowed(variant.limits.inductor(at)), at)
        self._drafts.append(self.say(words, [variant]))

    def settle_drafts(self, *, keep: bool) -> None:
        self._host.journal.withdraw([] if keep else self._drafts)
        self._drafts = []

    def say(self, words: Words, of: Sequence[Variant] = ()) -> Remark:
        status, message, source, data = words
        phase = "inference" if "inference" in self._host.state.timelines else "joint"
        is_cached = bool(of) and all(variant.trial.kept.is_cached for variant in of)
        remark = Remark(self._asked.plugin, status, message, source or self.source, is_cached)
        remark = dataclasses.replace(remark, stage="joint" if of else "run", data=data)
        remark = dataclasses.replace(remark, phase=phase * bool(of))
        self._said += 1
        if of and torch._C._current_graph_task_id() == -1:
            self._host.journal.add(remark)
        else:
            self._host.journal.publish(remark, keep=self._said <= _KEPT_REMARKS)
        return remark


def _as_eager(gm: GraphModule) -> Timeline | None:
    """A plugin may compile what the user wrote in eager code, and says so by an annotation."""
    if not any(node.meta.get("custom", {}).get("replaces_eager") for node in gm.graph.nodes):
        return None
    graph = copy_graph(gm).graph
    for node in graph.nodes:
        node.meta["val"] = node.meta.get("example_value")
    return timeline(graph, stored="all")

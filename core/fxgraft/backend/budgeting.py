"""Compiles one captured graph under a memory budget: as often as it takes for its code to fit."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch.fx import GraphModule

from fxgraft.backend.callers import is_recompile, is_saving
from fxgraft.backend.compiling import Compile
from fxgraft.backend.pieces.cutting import SITE, Cutting, why_whole
from fxgraft.backend.pieces.fitting import fit_pieces
from fxgraft.backend.resizing import compile_later, examples_of
from fxgraft.backend.step import runtime
from fxgraft.backend.step.guessing import Guess
from fxgraft.backend.step.pool import Pool
from fxgraft.backend.step.variants import Variant
from fxgraft.backend.symbols import Later, Symbols
from fxgraft.backend.trials import Trials
from fxgraft.backend.wrapping import wrap
from fxgraft.graph import Timeline, timeline
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.lifetimes import Sizes
from fxgraft.host.plans import Goal, Plan, Room
from fxgraft.planner import wording
from fxgraft.planner.judging import Limits, Trial, best_trial, first_goal
from fxgraft.planner.wording import Words
from fxgraft.report import Remark

_KEPT_REMARKS = 64
_SECONDS_PER_CALL = 1e-4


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
        variant = self._variant(gm, inputs, Symbols(examples), inputs, guess.room)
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
            inputs = call.examples
            if not room.parts:
                variant = self._variant(gm, inputs, Symbols(inputs), args, lambda limits: room)
            elif (found := self._in_parts(gm, inputs, room)) is None:
                return None
            else:
                variant = found
            variant.serves = call.guards()
            step = variant.trial.step
            return variant if step and step.is_recorded else None

        return compile_later(self._compile, call, self._settings, work)

    def _in_parts(self, gm: GraphModule, inputs: Sequence[Any], room: Room) -> Variant | None:
        from fxgraft.backend.parts.cutting import in_parts

        host, layers, symbols = self._host, self._cutting, Symbols(inputs)
        if why_whole(host, self._patches) or not host.implementers("propagate_chunk"):
            return None
        starts = [layers.facts.place[piece.nodes[0]] for piece in layers.pieces] if layers else []
        cutting, self.obstacle = in_parts(host, gm, starts, room.parts, self._patches)
        if cutting is None:
            return None
        sizes, gm = repr(symbols.hints), cutting.facts.gm
        trials = Trials(self._compile, gm, inputs, self._patches, sizes, self._before, self._votes)
        goal_for = lambda own: first_goal(self._asked, own, room)  # noqa: E731
        if (fitted := fit_pieces(cutting, trials, self._asked, goal_for)) is None:
            return None
        trial, calls = fitted.trial, len(cutting.pieces)
        if trial.peak() >= room.below:
            fitted.abandon()
            return None
        trial.kept.reinstate()
        plan = trial.state.plan or Plan([], 0, 0.0, 0, 0, False)
        trial.state.plan = plan._replace(seconds=plan.seconds + calls * _SECONDS_PER_CALL)
        host.state, host.goal = trial.state, trial.goal
        parts = max(words.data["parts"] for words in cutting.words)
        return Variant(trial.kept.compiled, trial, fitted.limits, symbols, parts=parts)

    def _variant(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        symbols: Symbols,
        real: Sequence[Any] | None,
        room_for: Callable[[Limits], Room],
    ) -> Variant:
        sizes = repr(symbols.hints)
        trials = Trials(
            self._compile, gm, inputs, self._patches, sizes, self._before, self._votes, real
        )
        trial, limits = self._fit(trials, lambda own: first_goal(self._asked, own, room_for(own)))
        trial.kept.reinstate()
        self._host.state, self._host.goal = trial.state, trial.goal
        return Variant(wrap(trial.kept.compiled, trial.state), trial, limits, symbols)

    def _fit(self, trials: Trials, goal_for: Callable[[Limits], Goal]) -> tuple[Trial, Limits]:
        """Each piece must save what it is handed, so the whole graph may have the smaller plan."""
        cut = self._cutting and fit_pieces(self._cutting, trials, self._asked, goal_for)
        if cut and cut.is_final:
            return cut.trial, cut.limits
        limits = Limits(trials.of_inductor(self.budget.bytes))
        trial = best_trial(goal_for(limits), limits, trials.run)
        if cut and cut.trial.peak() <= trial.peak():
            return cut.trial, limits
        if cut:
            cut.abandon()
        if self._cutting and limits.step:
            message = "the graph is not cut, since each piece would have to save its inputs"
            self._host.remark(self._cutting.plugin, "declined", message, SITE)
        return trial, limits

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

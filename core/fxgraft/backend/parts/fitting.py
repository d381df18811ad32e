"""Compiles a graph's plan in parts, in one of two ways.

Parts that are *apart* are calls of one piece, so they may be many and long. But a piece must save
its inputs, and some graphs cannot be cut. Then the parts are written out *within* the graph, or
within each kind of its layers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fxgraft.backend.parts.stretches import Limit, Stretch
from fxgraft.backend.parts.unrolling import Unroller
from fxgraft.backend.pieces.cutting import Cutting, cut_at, why_whole
from fxgraft.backend.pieces.facts import Facts
from fxgraft.backend.pieces.fitting import Fitted, fit_pieces
from fxgraft.backend.pieces.soundness import sound_cuts
from fxgraft.backend.step.prospects import DEEP
from fxgraft.backend.trials import Trials
from fxgraft.graph import learns_a_size, size_hint
from fxgraft.host.plans import Goal, Plan, Room
from fxgraft.planner.judging import Limits, best_trial
from fxgraft.planner.wording import Words

_SECONDS_PER_CALL = 1e-4
_SMALLER = 0.97
_FEW, _MANY = 4, 32
_MOST_OPS = 512
"""That one stretch may add to its graph."""
_OF_UNKNOWN_ROWS = 4


class InParts(NamedTuple):
    fitted: Fitted
    words: Sequence[Words]
    is_within: bool = False
    is_apart: bool = False

    @property
    def parts(self) -> int:
        return max(words.data["parts"] for words in self.words)


@dataclasses.dataclass
class Fitting:
    whole: Trials
    layers: Cutting | None
    asked: Goal
    goal_for: Callable[[Limits], Goal]
    room: Room
    may_guard: bool = True
    """False where no other plan can serve a call with too few rows."""
    obstacle: Words | None = None

    def best(self) -> InParts | None:
        unroller = self._unroller(self.whole)
        if self.room.is_within:
            found = self._if_smaller(self._within_layers(unroller))
        else:
            found = self._if_smaller(self._apart(unroller))
            if found is None and (self._learns_sizes or not self._is_deep):
                found = self._if_smaller(self._within_graph(unroller, self._in_a_graph))
        return found and found._replace(is_within=self.room.is_within)

    @property
    def _learns_sizes(self) -> bool:
        return any(map(learns_a_size, self.whole.gm.graph.nodes))

    @property
    def _is_deep(self) -> bool:
        """Then all of it, written out, would take too long to compile."""
        return self.layers is not None and max(map(len, self.layers.kinds)) >= DEEP

    def _if_smaller(self, found: InParts | None) -> InParts | None:
        if found and found.fitted.trial.peak() >= _SMALLER * self.room.below:
            found.fitted.abandon()
            return None
        return found

    def _apart(self, unroller: Unroller) -> InParts | None:
        host, layers = self.whole.compile.host, self.layers
        if why_whole(host, self.whole.patches) or self._learns_sizes:
            return None
        starts = [layers.facts.place[piece.nodes[0]] for piece in layers.pieces] if layers else []
        unrolled = unroller.unrolled(starts, self._anywhere, is_cut=True)
        self.obstacle = unroller.obstacle
        if unrolled is None:
            return None
        facts = Facts(unrolled.gm)
        if not (cuts := sound_cuts(facts, [facts.place[node] for node in unrolled.cuts])[0]):
            return None
        cutting = cut_at(host, self.asked.plugin, facts, cuts)
        cutting.is_of_parts, trials = True, dataclasses.replace(self.whole, gm=unrolled.gm)
        if (fitted := fit_pieces(cutting, trials, self.asked, self.goal_for)) is None:
            return None
        state, calls = fitted.trial.state, len(cutting.pieces)
        plan = state.plan or Plan([], 0, 0.0, 0, 0, False)
        state.plan = plan._replace(seconds=plan.seconds + calls * _SECONDS_PER_CALL)
        return InParts(fitted, unrolled.words, is_apart=True)

    def _within_layers(self, unroller: Unroller) -> InParts | None:
        if self.layers is None:  # the graph is one layer
            return self._within_graph(unroller, self._in_a_layer)
        words: list[Words] = []

        def rewritten(kinds: list[Trials]) -> list[Trials] | None:
            found = [self._rewritten(k, self._unroller(k), self._in_a_layer, words) for k in kinds]
            return [new or old for new, old in zip(found, kinds)] if any(found) else None

        fitted = fit_pieces(self.layers, self.whole, self.asked, self.goal_for, rewritten)
        return InParts(fitted, words) if fitted else None

    def _unroller(self, trials: Trials) -> Unroller:
        return Unroller(trials.compile.host, trials.gm, trials.patches, self._bytes)

    @property
    def _bytes(self) -> int:
        return self.room.allowed or self.asked.budget.bytes or 0

    def _within_graph(self, unroller: Unroller, most: Limit) -> InParts | None:
        words: list[Words] = []
        if (trials := self._rewritten(self.whole, unroller, most, words)) is None:
            return None
        limits = Limits(self.whole.of_inductor(self.asked.budget.bytes))
        goal = dataclasses.replace(self.goal_for(limits), plans=True)
        trial = best_trial(goal, limits, trials.run)
        return InParts(Fitted(trial, limits), words) if trial.step else None

    def _rewritten(
        self, trials: Trials, unroller: Unroller, most: Limit, words: list[Words]
    ) -> Trials | None:
        unrolled = unroller.unrolled((), most, is_cut=False)
        self.obstacle = self.obstacle or unroller.obstacle
        if unrolled is None:
            return None
        words += (each for each in unrolled.words if each not in words)
        sizes = f"{trials.sizes} {most.__name__} {self.room.parts} {self._bytes}"
        return dataclasses.replace(trials, gm=unrolled.gm, sizes=sizes)

    def _anywhere(self, stretch: Stretch) -> int:
        return self.room.parts if self.may_guard or isinstance(stretch.count, int) else 1

    def _in_a_graph(self, stretch: Stretch) -> int:
        if size_hint(stretch.count) is None:
            return _OF_UNKNOWN_ROWS
        affordable = max(_FEW, _MOST_OPS // max(1, len(stretch.members)))
        return min(self._anywhere(stretch), _MANY, 1 << (affordable.bit_length() - 1))

    def _in_a_layer(self, stretch: Stretch) -> int:
        """Recomputation deals with its other values, at less cost."""
        return self._in_a_graph(stretch) if stretch.is_wide else 1

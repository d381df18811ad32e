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

from fxgraft.backend import tally
from fxgraft.backend.callers import is_part_of_a_function, is_saving
from fxgraft.backend.compiling import Compile
from fxgraft.backend.pieces.cutting import SITE, Cutting
from fxgraft.backend.pieces.fitting import fit_pieces
from fxgraft.backend.symbols import Symbols, tracing_again, with_examples
from fxgraft.backend.trials import Trials
from fxgraft.backend.variants import Variant, Variants
from fxgraft.backend.wrapping import wrap
from fxgraft.errors import describe
from fxgraft.host.containment import is_fatal
from fxgraft.inductor.workspaces import of_cublas
from fxgraft.planner.judging import Limits, Trial, best_trial, first_goal
from fxgraft.planner.wording import Words
from fxgraft.report import Remark


class Budgeting:
    def __init__(self, whole: Compile, patches: Mapping[str, Any], cutting: Cutting | None) -> None:
        assert whole.host.goal is not None
        self._compile, self._patches, self._cutting = whole, patches, cutting
        self._host, self._asked = whole.host, whole.host.goal
        self._before = copy.deepcopy(whole.host.state)
        self._votes: dict[Any, set[int]] = {}
        self._is_whole = not (is_part_of_a_function(whole.gm) or tally.is_under_way())

    def run(self, inputs: Sequence[Any]) -> tuple[Any, Callable[..., Any]]:
        """The compiled graph, bare and with all that it needs at run time."""
        gm = self._compile.gm
        placeholders = gm.graph.find_nodes(op="placeholder")
        examples = [n.meta.get("example_value", x) for n, x in zip(placeholders, inputs)]
        # A saved function cannot plan again, so its one plan must serve as many sizes as any can.
        smallest = is_saving() and bool(Symbols(examples).hints)
        variant = self._variant(gm, inputs, examples, inputs, smallest)
        compiled, step = variant.trial.kept.compiled, variant.trial.step
        if step is None:
            return compiled, variant.run
        is_watched = step.is_recorded and not is_saving()
        if not (is_watched and variant.learns_sizes):
            alarm = variant.exceeded() if self._is_whole or not is_watched else None
            for words in filter(None, (variant.applied(), alarm)):
                self._host.journal.add(self._remark(words, variant))
        if not is_watched:
            return compiled, variant.run
        settings = functorch_config.get_config_copy()  # type: ignore[attr-defined]
        later = partial(self._later, examples, settings)
        return compiled, Variants(variant, later, self._publish, self._is_whole)

    def _variant(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        examples: Sequence[Any],
        real: Sequence[Any],
        smallest: bool,
    ) -> Variant:
        symbols, tensors = Symbols(examples), [*filter(torch.is_tensor, examples)]
        is_training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        beside = sum(of_cublas(device, is_training) for device in {x.device for x in tensors})
        sizes = repr(symbols.hints)
        trials = Trials(
            self._compile, gm, inputs, self._patches, sizes, self._before, self._votes, real
        )
        trial, limits = self._fit(
            trials, partial(Limits, self._asked.budget, beside=beside), smallest
        )
        trial.kept.reinstate()
        self._host.state, self._host.goal = trial.state, trial.goal
        return Variant(wrap(trial.kept.compiled, trial.state), trial, limits, symbols)

    def _fit(
        self, trials: Trials, limits_of: Callable[..., Limits], smallest: bool
    ) -> tuple[Trial, Limits]:
        """Each piece must save what it is handed, so the whole graph may have the smaller plan."""
        cut = self._cutting and fit_pieces(self._cutting, trials, self._asked, limits_of, smallest)
        if cut and cut.is_final:
            return cut.trial, cut.limits
        limits = limits_of(trials.of_inductor(self._asked.budget.bytes))
        goal = first_goal(self._asked.plugin, limits, smallest=smallest)
        if not (self._is_whole or limits.budget.bytes) and limits.ceiling() < tally.SMALL:
            trial = trials.run(dataclasses.replace(goal, plans=False))
        else:
            trial = best_trial(goal, limits, trials.run)
        if cut and cut.trial.peak() <= trial.peak():
            return cut.trial, limits
        if cut:
            cut.abandon()
        if self._cutting and limits.step:
            message = "the graph is not cut, since each piece would have to save its inputs"
            self._host.remark(self._cutting.plugin, "declined", message, SITE)
        return trial, limits

    def _later(
        self, examples: Sequence[Any], settings: dict[str, Any], args: Sequence[Any], smallest: bool
    ) -> Variant | None:
        """From a call of the compiled function."""
        try:
            with tracing_again(examples, args) as (fresh, guards), functorch_config.patch(settings):  # type: ignore[attr-defined]
                gm = with_examples(self._compile.gm, fresh)
                variant = self._variant(gm, fresh, fresh, args, smallest)
                variant.serves = guards()
        except Exception as error:
            if is_fatal(error):
                raise
            reason = describe(error).partition("\n")[0]
            self._publish(Words("declined", f"cannot plan for other sizes: {reason}", "", {}))
            return None
        if not variant.learns_sizes:
            self._host.journal.add(self._remark(variant.applied(), variant))
        return variant

    def _remark(self, words: Words, variant: Variant) -> Remark:
        status, message, source, data = words
        phase = "inference" if "inference" in variant.trial.state.timelines else "joint"
        source, is_cached = source or self._host.source, variant.trial.kept.is_cached
        return Remark(self._asked.plugin, status, message, source, is_cached, "joint", phase, data)

    def _publish(self, words: Words) -> None:
        status, message, source, data = words
        source = source or self._host.source
        self._host.journal.publish(
            Remark(self._asked.plugin, status, message, source, stage="run", data=data)
        )

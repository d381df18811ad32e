"""Compiles one captured graph under a memory budget: as often as it takes for its code to fit."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fxgraft.backend import tally
from fxgraft.backend.baseline import inductors_timelines
from fxgraft.backend.callers import is_part_of_a_function, is_saving
from fxgraft.backend.symbols import Symbols, tracing_again
from fxgraft.backend.variants import Variant, Variants
from fxgraft.backend.wrapping import wrap
from fxgraft.errors import describe
from fxgraft.graph import Allocation, Timeline
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.lifetimes import Sizer
from fxgraft.graph.subgraphs import graph_modules
from fxgraft.graph.values import leaves, tensors_in
from fxgraft.host.containment import is_fatal
from fxgraft.host.plans import Goal
from fxgraft.host.state import State
from fxgraft.inductor.ballot import voting_once
from fxgraft.inductor.workspaces import of_cublas
from fxgraft.planner.judging import Limits, Trial, best_trial, first_goal, step_of
from fxgraft.planner.wording import Words
from fxgraft.report import Remark

if TYPE_CHECKING:
    from fxgraft.backend.assembly import StandardHost

CompileOnce = Callable[[GraphModule, Sequence[Any], dict[str, Any], str], Any]
"""Takes the graph, its inputs, Inductor's settings and a part of the cache key."""


class Budgeting:
    def __init__(
        self,
        host: StandardHost,
        gm: GraphModule,
        patches: Mapping[str, Any],
        key: Callable[[], str | None],
        compile_once: CompileOnce,
    ) -> None:
        assert host.goal is not None
        self._host, self._gm, self._patches = host, gm, patches
        self._key, self._compile_once, self._asked = key, compile_once, host.goal
        self._before = copy.deepcopy(host.state)
        self._votes: dict[Any, set[int]] = {}
        self._is_whole = not (is_part_of_a_function(gm) or tally.is_under_way())
        host.is_judged = True

    def run(self, inputs: Sequence[Any]) -> tuple[Any, Callable[..., Any]]:
        """The compiled graph, bare and with all that it needs at run time."""
        placeholders = self._gm.graph.find_nodes(op="placeholder")
        examples = [n.meta.get("example_value", x) for n, x in zip(placeholders, inputs)]
        # A saved function cannot plan again, so its one plan must serve as many sizes as any can.
        smallest = is_saving() and bool(Symbols(examples).hints)
        variant = self._variant(self._gm, inputs, examples, inputs, smallest)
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
        smallest: bool = False,
    ) -> Variant:
        budget, hints = self._asked.budget, repr(Symbols(examples).hints)
        tensors = [x for x in examples if isinstance(x, torch.Tensor)]
        is_training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        beside = sum(of_cublas(device, is_training) for device in {x.device for x in tensors})
        key = self._key()
        own = inductors_timelines(gm, inputs, self._patches, budget.bytes, key and key + hints)
        limits = Limits(budget, own, beside)
        goal = first_goal(self._asked.plugin, limits, smallest=smallest)
        compile_for = partial(self._trial, gm, inputs, real, hints)
        if not self._is_whole and not budget.bytes and limits.ceiling() < tally.SMALL:
            trial = compile_for(dataclasses.replace(goal, plans=False))
        else:
            trial = best_trial(goal, limits, compile_for)
        trial.kept.reinstate()
        self._host.state, self._host.goal = trial.state, trial.goal
        return Variant(wrap(trial.kept.compiled, trial.state), trial, limits, Symbols(examples))

    def _trial(
        self, gm: GraphModule, inputs: Sequence[Any], real: Sequence[Any], hints: str, goal: Goal
    ) -> Trial:
        host = self._host
        failed, host.state = host.state.failed, copy.deepcopy(self._before)
        host.state.failed, host.goal = failed, goal
        if host.verifier:
            host.verifier.capture(real)
        kept = _Kept(host)
        patches = {**self._patches, "memory_planning": False}  # its pools are not read
        # The backward's bytes are needed before the forward runs.
        settings = {"force_non_lazy_backward_lowering": True}
        if patches.get("cpp_wrapper", config.cpp_wrapper) or _has_subclasses(gm):
            settings["donated_buffer"] = False  # ``inductor.donation`` reaches neither
        with functorch_config.patch(settings), voting_once(self._votes):  # type: ignore[attr-defined]
            kept.compiled = self._compile_once(copy_graph(gm), inputs, patches, f"{goal}{hints}")
        kept.withdraw()
        recorded = {phase: t for phase, t in host.state.timelines.items() if t.is_recorded}
        step = step_of(recorded) or host.state.timelines.get("planned")
        if step is not None:
            step.allocations += _copies(host.state, gm, step)
        return Trial(goal, host.state, step, kept)

    def _later(
        self, examples: Sequence[Any], settings: dict[str, Any], args: Sequence[Any], smallest: bool
    ) -> Variant | None:
        """From a call of the compiled function."""
        gm = copy_graph(self._gm)
        for node in (node for module in graph_modules(gm) for node in module.graph.nodes):
            node.meta.pop("unbacked_bindings", None)  # those are the first compile's symbols
        try:
            with tracing_again(examples, args) as (fresh, guards), functorch_config.patch(settings):  # type: ignore[attr-defined]
                for node, example in zip(gm.graph.find_nodes(op="placeholder"), fresh):
                    node.meta["example_value"] = example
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


class _Kept:
    """A trial's compiled graph, and what it has told the reports until it is known to be chosen."""

    compiled: Any

    def __init__(self, host: StandardHost) -> None:
        self._host, self._said = host, len(host.journal.remarks)
        self._shown = len(host.trace.stages) if host.trace else 0
        self._stages_run = host.stages_run

    def withdraw(self) -> None:
        """A failure stands, since its plugin stays out of the other trials."""
        host = self._host
        self.is_cached = host.stages_run == self._stages_run
        self._remarks = [r for r in host.journal.remarks[self._said :] if r.status != "failed"]
        host.journal.withdraw(self._remarks)
        if host.trace:
            self._stages = host.trace.stages[self._shown :]
            del host.trace.stages[self._shown :]

    def reinstate(self) -> None:
        self._host.journal.reinstate(self._remarks)
        if self._host.trace:
            self._host.trace.stages += self._stages


def _has_subclasses(gm: GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in gm.graph.nodes)
    return any(map(is_traceable_wrapper_subclass, tensors_in(list(values))))


def _copies(state: State, gm: GraphModule, step: Timeline) -> Iterator[Allocation]:
    """The small saved tensors that are copied after each forward, lest the caller write them."""
    ends = (gm.graph.find_nodes(op="placeholder"), leaves(gm.graph.output_node().args))
    first, last = step.backward_starts or 0, len(step.steps) - 1
    sizer = Sizer(step.sizes)
    step.sizes = sizer.sizes
    for guard in state.guards:
        tensor = ends[guard.is_output][guard.position].meta.get("example_value")
        if guard.copy_bytes and isinstance(tensor, torch.Tensor):
            size, formula = sizer(tensor.numel() * tensor.element_size())
            formula = formula and f"({formula}) * (({formula}) <= {guard.copy_bytes})"
            size *= size <= guard.copy_bytes
            yield Allocation(size, first, last, "saved", formula, tensor.device.type, "a copy")

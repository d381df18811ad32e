"""Compiles one graph for one memory goal after another, and keeps each compile apart."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft.backend.baseline import inductors_timelines
from fxgraft.backend.compiling import Compile, Kept
from fxgraft.backend.notes import remembered
from fxgraft.graph import Allocation, Timeline
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.lifetimes import Sizer
from fxgraft.graph.values import leaves
from fxgraft.host.plans import Goal, Rung, Surveyed
from fxgraft.host.state import State
from fxgraft.inductor.ballot import voting_once
from fxgraft.planner.judging import Trial, step_of

_COPY = "a copy"


@dataclasses.dataclass
class Trials:
    compile: Compile
    gm: GraphModule
    inputs: Sequence[Any]
    patches: Mapping[str, Any]
    sizes: str
    """The values of the symbols, which plans depend on and torch's cache keys leave out."""
    before: State
    votes: dict[Any, set[int]] = dataclasses.field(default_factory=dict)
    real: Sequence[Any] | None = None
    """The call's own arguments, if ``inputs`` are not."""

    def __post_init__(self) -> None:
        # The backward's bytes are needed before the forward runs.
        self.compile.is_eager = self.compile.host.is_judged = True

    def of_inductor(self, room: int | None) -> dict[str, Timeline]:
        def make() -> Any:
            found = inductors_timelines(
                self.gm, self.inputs, self.patches, room, self.compile.handover
            )
            return {phase: timeline.as_json() for phase, timeline in found.items()}

        def read(saved: Any) -> dict[str, Timeline]:
            return {phase: Timeline.from_json(timeline) for phase, timeline in saved.items()}

        return remembered(self._key("inductor"), self.inputs, self.patches, make, read)

    def ladder(self, goal: Goal) -> list[Rung]:
        """It is empty if the graph has nothing to plan."""

        def make() -> Sequence[Rung]:
            kept = Kept(self.compile.host)
            try:
                self.run(dataclasses.replace(goal, surveys=True))
            except Surveyed as survey:
                kept.withdraw()
                return survey.ladder
            return []

        key = self._key(f"ladder {goal}")
        return remembered(
            key, self.inputs, self.patches, make, lambda rows: [Rung(*r) for r in rows]
        )

    def run(self, goal: Goal) -> Trial:
        host = self.compile.host
        failed, host.state = host.state.failed, copy.deepcopy(self.before)
        host.state.failed, host.goal = failed, goal
        if host.verifier:
            host.verifier.capture(self.real or self.inputs)
        kept = Kept(host)
        patches = {**self.patches, "memory_planning": False}  # its pools are not read
        with voting_once(self.votes):
            gm, also = copy_graph(self.gm), f"{goal} {self.sizes}"
            kept.compiled = self.compile.once(gm, self.inputs, patches, also)
        kept.withdraw()
        timelines = host.state.timelines
        if kept.is_cached and self.compile.is_cacheable and step_of(timelines) is None:
            self.compile.is_cacheable = False  # a half with no kernel stores no timeline
            return self.run(goal)
        if "forward" in timelines:
            timelines["forward"].allocations += _copies(host.state, self.gm, timelines)
        recorded = {
            phase: timeline for phase, timeline in timelines.items() if timeline.is_recorded
        }
        return Trial(goal, host.state, step_of(recorded) or timelines.get("planned"), kept)

    def _key(self, what: str) -> str | None:
        return (
            key := self.compile.cache_key()
        ) and f"{key} {what} {self.sizes} {self.compile.handover}"


def _copies(
    state: State, gm: GraphModule, timelines: Mapping[str, Timeline]
) -> Iterator[Allocation]:
    """The small saved tensors that are copied after each forward, lest the caller write them."""
    ends = (gm.graph.find_nodes(op="placeholder"), leaves(gm.graph.output_node().args))
    forward, last = timelines["forward"], len(timelines["forward"].steps) - 1
    forward.sizes = (sizer := Sizer(forward.sizes)).sizes
    for guard in state.guards:
        tensor = ends[guard.is_output][guard.position].meta.get("example_value")
        if guard.copy_bytes and isinstance(tensor, torch.Tensor) and "backward" in timelines:
            size, formula = sizer(tensor.numel() * tensor.element_size())
            formula = formula and f"({formula}) * (({formula}) <= {guard.copy_bytes})"
            size *= size <= guard.copy_bytes
            yield Allocation(
                size, last, last, "saved", formula, tensor.device.type, outputs=[_COPY]
            )
    if state.guards and (backward := timelines.get("backward")):
        backward.allocations.append(
            Allocation(0, 0, len(backward.steps) - 1, name=_COPY, is_input=True)
        )

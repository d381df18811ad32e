"""Gathers the timeline of each graph that one compile hands to Inductor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch.fx import Graph, GraphModule

from fxgraft.graph import Timeline, is_call, owners, results_of, timeline
from fxgraft.graph.boundary import position_of
from fxgraft.graph.lifetimes import RESULT, position_label
from fxgraft.graph.subgraphs import is_subgraph
from fxgraft.graph.values import leaves, nodes_in
from fxgraft.inductor.allocations import Recording, record


class Recorder:
    def __init__(
        self, done: Callable[[str, Timeline], None], room: int | None = None, is_dry: bool = False
    ) -> None:
        """``done`` takes a phase and its timeline. The rest is that of a ``Recording``."""
        self._done, self._room, self._is_dry = done, room, is_dry
        self._names: list[str] = []

    def begin(self, gm: GraphModule, phase: str) -> None:
        """Before any pass. A backward knows the forward's outputs by their present names."""
        self._names = [str(output) for output in leaves(gm.graph.output_node().args)]
        if not any(map(is_call, gm.graph.nodes)):  # Inductor generates nothing then
            self._done(phase, Timeline([], ["output"], is_recorded=True))

    def mark(self, graph: Graph, phase: str) -> None:
        """After the last pass."""
        if graph.owning_module is not None and not is_subgraph(graph.owning_module):
            done, is_backward = partial(self._done, phase), phase == "backward"
            record(
                graph, Recording(done, self._outputs(graph), is_backward, self._room, self._is_dry)
            )

    def estimate(self, graph: Graph) -> Timeline:
        """To stand in until the code is read, or if there is none."""
        found, owner = timeline(graph), owners(graph.nodes)
        by_name = {allocation.name: allocation for allocation in found.allocations}
        for names, output in zip(self._outputs(graph), leaves(graph.output_node().args)):
            for node in nodes_in([output]):
                if owner[node].name in by_name:
                    by_name[owner[node].name].outputs += names
        return found

    def _outputs(self, graph: Graph) -> list[list[str]]:
        labels = [[name] for name in self._names]
        for index, desc in results_of(graph).items():
            position = position_of(getattr(desc, "grad_of", desc))
            labels[index] += [RESULT, *([] if position is None else [position_label(position)])]
        return labels

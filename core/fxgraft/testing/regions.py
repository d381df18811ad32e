"""Checks ``detect_regions`` by collapsing its regions, running them, and expanding them again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft.answers import Refuse
from fxgraft.errors import PluginError
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.snapshot import Snapshot
from fxgraft.regions import Region, RegionError, collapse, expand
from fxgraft.testing.host import Host
from fxgraft.testing.numbers import difference, tolerance_for
from fxgraft.testing.outcomes import outcome
from fxgraft.testing.rewrites import compiled_outcome


def check_regions(host: Host, fn: Callable[..., Any], *args: Any) -> list[Region]:
    """Check ``detect_regions`` on the graphs that the schedule stage sees, and return the regions.

    They must not overlap, form a cycle or hold a collective. With each as one call, and once they
    are expanded again, the graph must compute what it did. ``fn`` may be a graph, which is used as
    it is.
    """
    __tracebackhide__ = True
    if isinstance(fn, GraphModule):
        graphs = [(copy_graph(fn), list(args))]
    else:
        _, seen = compiled_outcome(Host(), fn, args, "schedule")
        graphs = [(graph.before, graph.inputs) for graph in seen.values() if graph.inputs]
    subject = host._subject
    regions = [region for graph in graphs for region in _round_trip(host, subject, *graph)]
    if not regions:
        raise AssertionError(f"{subject} finds no region, so there is nothing to check.")
    return regions


def _round_trip(host: Host, subject: str, gm: GraphModule, inputs: Sequence[Any]) -> list[Region]:
    __tracebackhide__ = True
    from fxgraft.backend.dry_run import interpret

    def run() -> dict[str, Any]:
        with torch.no_grad():
            return outcome(lambda *args: interpret(gm, list(args)), inputs)

    expected, before = run(), Snapshot(gm)
    try:
        regions = host.ask("detect_regions", gm=gm)
    except PluginError as error:
        if isinstance(error.__cause__, RegionError):
            raise AssertionError(f"{subject}'s regions are invalid: {error.__cause__}") from None
        raise
    if before.changed():
        raise AssertionError(
            f"{subject} edits the graph in detect_regions, which only describes it"
        )
    if isinstance(regions, Refuse | None) or host.calls[-1].plugin != subject:
        return []

    names = {node.name for node in gm.graph.nodes}
    collapse(gm, regions)
    problem = difference(run(), expected, tolerance_for(expected))
    if problem is None:
        expand(gm)
        problem = difference(run(), expected, tolerance_for(expected))
    if problem is None and (lost := names ^ {node.name for node in gm.graph.nodes}):
        problem = f"the nodes {', '.join(sorted(lost))} come or go"
    if problem is not None:
        raise AssertionError(f"in the round trip of {subject}'s regions, {problem}.")
    return list(regions)

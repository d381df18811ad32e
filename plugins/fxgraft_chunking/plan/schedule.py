"""Groups a region's results into loops.

A member that needs a total over all rows, or the upstream gradient, cannot share a loop with the
members that it waits for. It goes in a later loop, which rebuilds its blocks of the logits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from fxgraft.graph import closure, is_tangent
from fxgraft_chunking.plan.region import Region

_BACKWARD = 1000
"""The phase of a tangent: later than any loop of the forward."""


@dataclass
class Loop:
    results: list[Node]
    saved: set[Node] = field(default_factory=set)
    """Per-row members that it reads from an earlier loop instead of computing them again."""


def phases(region: Region, given: Collection[Node] = ()) -> dict[Node, int]:
    """For each node, how many loops must end before it can run. ``given`` nodes wait for none."""
    phase: dict[Node, int] = {}
    for node in region.seed.graph.nodes:
        waits = [
            phase[source] + (source in region.members and not region.is_internal(source, node))
            for source in node.all_input_nodes
        ]
        phase[node] = (
            0 if node in given else _BACKWARD if is_tangent(node) else max(waits, default=0)
        )
    return phase


def results(region: Region) -> list[Node]:
    """The members that something outside needs, in graph order."""
    graph = region.seed.graph
    roots = [node for node in graph.nodes if node.op != "placeholder" and node.is_impure()]
    live = closure(roots, lambda node: node.all_input_nodes)
    return [
        node
        for node in graph.nodes
        if node in region.members and any(user in live for user in region.outside_users(node))
    ]


def members_of(region: Region, loop: Loop) -> list[Node]:
    """The members that ``loop`` computes, in graph order."""
    needed = closure(
        loop.results,
        lambda node: (
            source
            for source in node.all_input_nodes
            if region.is_internal(source, node) and source not in loop.saved
        ),
    )
    return [node for node in region.seed.graph.nodes if node in needed]


def schedule(region: Region, passes_on: bool = True) -> list[Loop]:
    """``passes_on``: whether a loop reads the per-row values of earlier ones, or rebuilds them."""
    phase = phases(region)
    by_phase = defaultdict(list)
    for node in results(region):
        by_phase[phase[node]].append(node)
    loops = [Loop(by_phase[key]) for key in sorted(by_phase)]
    computed_in: dict[Node, Loop] = {}
    for loop in loops if passes_on else ():
        loop.saved = set(computed_in)
        members = members_of(region, loop)
        loop.saved &= {source for node in members for source in node.all_input_nodes}
        for node in loop.saved:
            if node not in computed_in[node].results:
                computed_in[node].results.append(node)
        computed_in |= {n: loop for n in members if n in region.layouts and n not in region.wide}
    position = {node: index for index, node in enumerate(phase)}
    for loop in loops:
        loop.results.sort(key=position.__getitem__)
    return loops

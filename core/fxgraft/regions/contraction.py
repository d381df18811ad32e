"""Checks regions, and orders a graph as steps of which each region is one."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fxgraft.graph import collective_kind, ordering_edges, stable_order
from fxgraft.regions.region import Region, RegionError


def contract(
    gm: GraphModule,
    regions: Sequence[Region],
    edges: Mapping[Node, Sequence[Node]] | None = None,
) -> list[tuple[Node, ...]]:
    """The graph as steps, each a region or one other node, in the valid order nearest its own.

    Raises ``RegionError`` if there is no such order. Pass ``ordering_edges(gm)`` if it is at hand.
    """
    position = {node: index for index, node in enumerate(gm.graph.nodes)}
    step_of = _first_positions(position, regions)
    steps: dict[int, list[Node]] = defaultdict(list)
    for node, index in position.items():
        steps[step_of.setdefault(node, index)].append(node)

    after = ordering_edges(gm) if edges is None else edges

    def needs(step: int) -> set[int]:
        earlier = (e for node in steps[step] for e in (*node.all_input_nodes, *after.get(node, ())))
        return {step_of[node] for node in earlier} - {step}

    try:
        return [tuple(steps[step]) for step in stable_order(steps, needs)]
    except graphlib.CycleError as error:
        cycle = error.args[1][:-1]
    start = cycle.index(min(cycle))
    names = [_name(steps[step]) for step in (*cycle[start:], *cycle[: start + 1])]
    names[6:-1] = ["..."] if len(names) > 8 else names[6:-1]
    raise RegionError(f"regions would form a cycle: {' before '.join(names)}")


def _first_positions(position: Mapping[Node, int], regions: Any) -> dict[Node, int]:
    """For each node in a region, where that region begins."""
    if not isinstance(regions, (list, tuple)):
        raise RegionError(f"expected a list of fxgraft.regions.Region, not {regions!r}")
    first: dict[Node, int] = {}
    for region in regions:
        if not isinstance(region, Region):
            raise RegionError(f"expected a fxgraft.regions.Region, not {region!r}")
        for node in region.nodes:
            if node not in position:
                raise RegionError(f"a region holds {node.name}, which is not in this graph")
            if not node.op.startswith("call"):
                raise RegionError(f"a region holds the {node.op} {node.name}, which is not an op")
            if collective_kind(node):
                raise RegionError(f"a region holds {node.name}; a collective or wait never fuses")
            if node in first:
                raise RegionError(f"regions overlap: {node.name} is in two of them")
        first |= dict.fromkeys(region.nodes, min(position[node] for node in region.nodes))
    return first


def _name(nodes: Sequence[Node]) -> str:
    return nodes[0].name if len(nodes) == 1 else f"the region {nodes[0].name}..{nodes[-1].name}"

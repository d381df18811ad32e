"""Finds fusion regions: the connected parts of each unbroken run of fusible nodes."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch.fx import GraphModule, Node

from fxgraft.graph import launches_kernel, ordering_edges, tensors
from fxgraft.inductor.nodes import is_fusible
from fxgraft.regions import Region, traffic
from fxgraft_overlap.costs import CostModel


def find_regions(gm: GraphModule, costs: CostModel) -> list[Region]:
    edges = ordering_edges(gm)
    regions = []
    for run in _runs(gm):
        for nodes in _components(run, edges):
            if sum(map(launches_kernel, nodes)) >= 2:
                size = sum(traffic(nodes))
                regions.append(Region(nodes, size, costs.kernel_seconds(nodes, size)))
    return regions


def _runs(gm: GraphModule) -> Iterator[list[Node]]:
    run: list[Node] = []
    for node in gm.graph.nodes:
        if is_fusible(node):
            run.append(node)
        elif run and node.op not in ("get_attr", "placeholder"):  # those are data, not ops
            yield run
            run = []


def _components(run: Sequence[Node], edges: Mapping[Node, Sequence[Node]]) -> list[list[Node]]:
    parent: dict[Node, Node] = {}

    def find(node: Node) -> Node:
        while parent[node] is not node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for node in run:
        inputs = [n for n in node.all_input_nodes if n in parent]
        # A size computed from the graph's inputs does not connect the tensors that share it.
        if inputs or tensors(node) or launches_kernel(node) or "val" not in node.meta:
            parent[node] = node
            for other in inputs:
                parent[find(other)] = find(node)

    # With a write in between, two parts may each have to come first. Then they are one.
    ordered = [(n, e) for n in parent for e in edges.get(n, ()) if e in parent]
    if crossing := [(find(n), find(e)) for n, e in ordered if find(n) is not find(e)]:
        sorter: graphlib.TopologicalSorter[Node] = graphlib.TopologicalSorter()
        for later, earlier in crossing:
            sorter.add(later, earlier)
        try:
            sorter.prepare()
        except graphlib.CycleError:
            for later, earlier in crossing:
                parent[find(earlier)] = find(later)

    components = defaultdict(list)
    for node in list(parent):
        components[find(node)].append(node)
    return list(components.values())

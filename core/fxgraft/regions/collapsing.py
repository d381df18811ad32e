"""Collapses regions into ``call_module`` nodes, and expands them again."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from fxgraft.graph import arrange, effect_of
from fxgraft.inductor.tlparse import log_graph
from fxgraft.regions.contraction import contract
from fxgraft.regions.region import Region, RegionError

_KEY = "fxgraft_region"


def collapse(gm: GraphModule, regions: Sequence[Region]) -> dict[Node, Region]:
    """Replace each region with a call of a new submodule, and return the region of each call.

    A call returns the value that is used outside it, or a tuple if there are several or none.
    Invalid regions raise ``RegionError`` and leave the graph as it was.
    """
    steps = contract(gm, regions)
    log_graph("fxgraft_regions_before_collapse", gm)
    graph = gm.graph
    arrange(graph, [node for step in steps for node in step])

    region_of = {node: region for region in regions for node in region.nodes}
    names = (name for i in itertools.count() if not hasattr(gm, name := f"region_{i}"))
    calls: dict[Node, Region] = {}
    values: dict[Node, Node] = {}
    for step in steps:
        if step[0] in region_of:
            calls[_call(gm, next(names), step, values)] = region_of[step[0]]
    _replace(values, [node for step in steps if step[0] in region_of for node in step])
    graph.lint()
    gm.recompile()
    log_graph("fxgraft_regions_after_collapse", gm)
    return calls


def _call(gm: GraphModule, name: str, nodes: Sequence[Node], values: dict[Node, Node]) -> Node:
    """Put a call that computes ``nodes`` before them, and add its results to ``values``."""
    inside = set(nodes)
    inputs = dict.fromkeys(i for node in nodes for i in node.all_input_nodes if i not in inside)
    outputs = [node for node in nodes if any(user not in inside for user in node.users)]

    body = Graph()
    copies: dict[Node, Node] = {}
    for node in inputs:
        copies[node] = body.placeholder(node.name)
        copies[node].target = copies[node].name
        copies[node].meta = _value_meta(node)
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
        copies[node].meta[_KEY + "_name"] = node.name
    results = tuple(copies[node] for node in outputs)
    body.output(results[0] if len(results) == 1 else results)
    root = gm if any(node.op == "call_module" for node in nodes) else torch.nn.Module()
    module = GraphModule(root, body)
    # Dead code elimination reads this, and so spares a region that only mutates.
    module._is_impure = any(map(effect_of, nodes))  # type: ignore[assignment]
    gm.add_module(name, module)

    with gm.graph.inserting_before(nodes[0]):
        call = gm.graph.call_module(name, tuple(inputs))
        if len(outputs) == 1:
            call.meta, values[outputs[0]] = _value_meta(outputs[0]), call
        else:
            call.meta["val"] = tuple(node.meta.get("val") for node in outputs)
            for index, node in enumerate(outputs):
                values[node] = gm.graph.call_function(operator.getitem, (call, index))
                values[node].meta = _value_meta(node)
    call.meta[_KEY] = True
    return call


def _value_meta(node: Node) -> dict[str, object]:
    return {k: node.meta[k] for k in ("val", "tensor_meta", "stack_trace") if k in node.meta}


def _replace(values: Mapping[Node, Node], old: Sequence[Node]) -> None:
    """Redirect users and erase ``old``. Each user is rebuilt once, however many inputs it has."""
    doomed = set(old)
    for user in dict.fromkeys(u for node in values for u in node.users if u not in doomed):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda n: values.get(n, n))
    for node in old:
        node.args, node.kwargs = (), {}
    for node in old:
        node.graph.erase_node(node)


def expand(gm: GraphModule) -> dict[Node, tuple[Node, ...]]:
    """Inline every collapsed region where it now stands, and remove its submodule.

    Returns the replacements of each node that is gone: a region's nodes in order for its call,
    and the one value for a ``getitem`` of it. Nodes get their names and metadata back.
    """
    graph = gm.graph
    calls = [node for node in graph.nodes if node.op == "call_module" and _KEY in node.meta]
    for call in calls:
        is_tuple = isinstance(_body(gm, call).output_node().args[0], tuple)
        if is_tuple and any(user.target is not operator.getitem for user in call.users):
            raise RegionError(f"the results of {call.name} may be used only through getitem")
    log_graph("fxgraft_regions_before_expand", gm)

    taken = {node.name for node in graph.nodes}
    replacements: dict[Node, tuple[Node, ...]] = {}
    values: dict[Node, Node] = {}
    for call in calls:
        _inline(gm, call, values, replacements, taken)
    modules = {str(call.target) for call in calls}
    _replace(values, list(replacements))
    for name in modules:
        delattr(gm, name)
    graph.lint()
    gm.recompile()
    log_graph("fxgraft_regions_after_expand", gm)
    # A region may hold an earlier region's call, which has only now come back.
    if any(n.op == "call_module" and _KEY in n.meta for r in replacements.values() for n in r):
        inner = expand(gm)
        for old, nodes in replacements.items():
            flat = (new for node in nodes for new in inner.get(node, (node,)))
            replacements[old] = tuple(dict.fromkeys(flat))
    return replacements


def _body(gm: GraphModule, call: Node) -> Graph:
    return gm.get_submodule(str(call.target)).graph  # type: ignore[return-value]


def _inline(
    gm: GraphModule,
    call: Node,
    values: dict[Node, Node],
    replacements: dict[Node, tuple[Node, ...]],
    taken: set[str],
) -> None:
    body = _body(gm, call)
    copies: dict[Node, Node] = dict(zip(body.find_nodes(op="placeholder"), call.args))  # type: ignore[arg-type]
    inlined = []
    with gm.graph.inserting_before(call):
        for node in body.nodes:
            if node.op not in ("placeholder", "output"):
                copy = copies[node] = gm.graph.node_copy(node, copies.__getitem__)
                # The graph still reserves the names of erased nodes, so it has made up another.
                name = copy.meta.pop(_KEY + "_name", copy.name)
                copy.name = copy.name if name in taken else name
                taken.add(copy.name)
                inlined.append(copy)
    replacements[call] = tuple(inlined)
    result: Any = map_arg(body.output_node().args[0], copies.__getitem__)
    if isinstance(result, Node):
        values[call] = result
        return
    for user in call.users:
        values[user] = result[user.args[1]]
        replacements[user] = (values[user],)


def carry_over(
    dependencies: Mapping[Node, Iterable[Node]], replacements: Mapping[Node, Sequence[Node]]
) -> dict[Node, list[Node]]:
    """Restate ``{node: nodes that it must follow}`` for the graph that ``expand`` left.

    To follow a region is to follow its last nodes, those that nothing in it uses. What a region
    must follow, its first nodes must. No node comes to depend on its own region.
    """
    region_of = {new: old for old, ns in replacements.items() if _KEY in old.meta for new in ns}

    @functools.cache
    def ends(old: Node, last: bool) -> list[Node]:
        nodes = replacements.get(old, (old,))
        inside = set(nodes)
        return [n for n in nodes if inside.isdisjoint(n.users if last else n.all_input_nodes)]

    carried: dict[Node, dict[Node, None]] = {}
    for later, earlier in dependencies.items():
        lasts = [node for old in earlier for node in ends(old, True)]
        for first in ends(later, False):
            home = region_of.get(first, first)
            if others := [node for node in lasts if region_of.get(node, node) is not home]:
                carried.setdefault(first, {}).update(dict.fromkeys(others))
    return {node: list(earlier) for node, earlier in carried.items()}

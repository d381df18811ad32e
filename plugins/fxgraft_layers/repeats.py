"""Finds the layers of a model: numbered modules that are like others in their container."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from fxgraft.graph import is_call, is_tensor, nbytes, shape, value

# Dynamo spells a module as code: "L['self'].layers.3", or "L['blocks'][3]".
_NUMBERED = re.compile(r"(.*?)(?:\._modules)?(?:\.\d+|\['?\d+'?\])")


@dataclass(eq=False)
class Child:
    """One call of a numbered module."""

    container: str
    kind: type
    nodes: list[Node] = field(default_factory=list)


def layer_starts(graph: Graph) -> list[Node]:
    """The first node of each layer, and the first after each run of them."""
    calls = [node for node in graph.nodes if is_call(node) and value(node) is not None]
    stacks = {node: _numbered(node) for node in calls}
    following, crossing = dict(itertools.pairwise(calls)), _crossing(calls)
    starts: set[Node | None] = set()

    def search(nodes: Sequence[Node], depth: int) -> None:
        for children in _containers(nodes, stacks, depth):
            layers = _layers(children, crossing)
            for layer in layers:
                starts.update((layer[0].nodes[0], following.get(layer[-1].nodes[-1])))
            for child in set(children).difference(*layers):
                search(child.nodes, depth + 1)

    search(calls, 0)
    cuts = [node for node in calls[1:] if node in starts]
    return _without_glue(calls, cuts)


def weights_of(node: Node) -> list[Node]:
    """The matrices among the graph's inputs that it reads, as a weight is."""
    inputs = (source for source in node.all_input_nodes if not is_call(source))
    matrices = (source for source in inputs if is_tensor(source) and len(shape(source)) > 1)
    return [m for m in matrices if isinstance(value(m), torch.nn.Parameter) or len(m.users) == 1]


def _numbered(node: Node) -> list[tuple[str, str, type]]:
    """The numbered modules that it runs in, outermost first: each call, container and class."""
    stacks = [node.meta.get("nn_module_stack") or {}]
    for source in (source for source in node.all_input_nodes if source.op == "get_attr"):
        # A checkpoint may be called from outside the module that its body runs.
        if isinstance(
            body := getattr(node.graph.owning_module, str(source.target), None), GraphModule
        ):
            inner = [
                n.meta["nn_module_stack"] for n in body.graph.nodes if n.meta.get("nn_module_stack")
            ]
            if inner:
                stacks.append(
                    {key: inner[0][key] for key in inner[0] if all(key in s for s in inner)}
                )
    found = (
        (key, _NUMBERED.fullmatch(path), kind) for key, (path, kind) in max(stacks, key=len).items()
    )
    return [(key, match[1], kind) for key, match, kind in found if match]


def _containers(
    nodes: Sequence[Node], stacks: dict[Node, list[tuple[str, str, type]]], depth: int
) -> Iterator[list[Child]]:
    children: dict[str, Child] = {}
    for node in (node for node in nodes if len(stacks[node]) > depth):
        call, container, kind = stacks[node][depth]
        children.setdefault(call, Child(container, kind)).nodes.append(node)
    containers: dict[str, list[Child]] = {}
    for child in children.values():
        containers.setdefault(child.container, []).append(child)
    return iter(containers.values())


def _layers(children: Sequence[Child], crossing: dict[Node, int]) -> list[Sequence[Child]]:
    """A flat list may spend several children on one layer. That starts where the least crosses."""
    likeness = [*map(_likeness, children)]
    counts, last = Counter(likeness), dict[Hashable, int]()
    repeated = [i for i, like in enumerate(likeness) if like and counts[like] > 1]
    spans: dict[int, int] = {}
    for index in repeated:
        if (earlier := last.get(likeness[index])) is not None:
            spans[earlier] = spans[index] = index - earlier
        last[likeness[index]] = index
    layers, end = [], 0
    for index in repeated:
        rivals = (other for other in repeated if index < other < index + spans[index])
        least = min((crossing[children[other].nodes[0]] for other in rivals), default=None)
        if index >= end and (least is None or crossing[children[index].nodes[0]] <= least):
            layers.append(children[index : (end := index + spans[index])])
    return layers


def _likeness(child: Child) -> Hashable:
    """None for one with no weight, such as an activation, which is no layer by itself."""
    weights = [str(shape(weight)) for node in child.nodes for weight in weights_of(node)]
    return (child.kind, *weights) if weights else None


def _crossing(calls: Sequence[Node]) -> dict[Node, int]:
    """For each call, the bytes of the earlier values that it or a later one reads."""
    place = {node: index for index, node in enumerate(calls)}
    changes = [0] * (len(calls) + 1)
    for node in calls:
        last = max((place[user] for user in node.users if user in place), default=place[node])
        changes[place[node] + 1] += nbytes(node)
        changes[last + 1] -= nbytes(node)
    return dict(zip(calls, itertools.accumulate(changes)))


def _without_glue(calls: Sequence[Node], cuts: Sequence[Node]) -> list[Node]:
    """What lies between two layers and reads no weight, as a residual sum, joins the first."""
    starts, stretches = set(cuts), [[]]  # type: ignore[var-annotated]
    for node in calls:
        stretches += [[]] * (node in starts)
        stretches[-1].append(node)
    is_glue = [not any(map(weights_of, stretch)) for stretch in stretches[1:]]
    kept = [cut for cut, glue in zip(cuts[:-1], is_glue) if not glue]
    return [*kept, *cuts[-1:]]

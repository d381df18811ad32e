"""Decides where a match's replacement can go, or why its ops cannot run in one place."""

from __future__ import annotations

import operator
from typing import NamedTuple

from torch.fx import Node

from fxgraft.graph.aliasing import storages, written
from fxgraft.graph.modes import mode_of
from fxgraft.graph.values import leaves
from fxgraft.patterns.match import REFUSED, Match, Miss, Output
from fxgraft.patterns.terms import in_graph
from fxgraft.patterns.wording import describe
from fxgraft.patterns.writes import Writes


class Placement(NamedTuple):
    before: Node
    inputs: list[Node]
    outputs: list[Output]
    removed: list[Node]
    """The nodes that go, unless something still reads them."""
    written: set[Node]
    """The inputs that the matched ops change in place."""


def place(match: Match, writes: Writes, *, unpack: bool) -> Placement | Miss:
    """With ``unpack``, each item of a root that returns a tuple is an output of its own."""
    captures = leaves((match.args, match.kwargs))
    inputs = list(dict.fromkeys(in_graph(n) for n in captures if isinstance(n, Node)))
    outputs, items = (match._outputs, []) if match._outputs is not None else _of_root(match, unpack)
    last = match.nodes[-1]
    before = min([last, *(user for output in outputs for user, _ in output.uses)])
    if late := next((node for node in inputs if not node < before), None):
        reason = f"one result is used before an input, the {describe(late)}, is ready"
        return Miss(reason, before, REFUSED)
    if (
        len(
            {_surroundings(node) for node in (*match.nodes, before.prev if before < last else last)}
        )
        > 1
    ):
        return Miss("grad mode, autocast or the stream changes inside the match", last, REFUSED)
    changed_inputs: set[Node] = set()
    if writes.any_writes:
        if (miss := _hazard(match, inputs, writes, before)) is not None:
            return miss
        changed = set().union(*(storages(n) for node in match.nodes for n in written(node)))
        changed_inputs = {node for node in inputs if not changed.isdisjoint(storages(node))}
    return Placement(before, inputs, outputs, [*match.nodes, *items], changed_inputs)


def _of_root(match: Match, unpack: bool) -> tuple[list[Output], list[Node]]:
    root = match.node
    value = root.meta.get("val")
    if value is None and not root.users:
        return [], []
    if not (unpack and isinstance(value, (list, tuple))):
        return [Output(value, [(user, root) for user in root.users])], []
    outputs = [Output(item, []) for item in value]
    items = [user for user in root.users if user.target is operator.getitem]
    for item in items:
        outputs[item.args[1]].uses.extend((user, item) for user in item.users)  # type: ignore[index]
    return outputs, items


def _surroundings(node: Node) -> tuple[object, object]:
    return mode_of(node), (node.meta.get("custom") or {}).get("stream")


def _hazard(match: Match, inputs: list[Node], writes: Writes, before: Node) -> Miss | None:
    """The replacement reads and writes at one moment what the ops did at several."""
    covered, first, last = set(match.nodes), match.nodes[0], match.nodes[-1]
    for node in match.nodes:
        for source in node.all_input_nodes:
            start, end = (first, last) if source in covered else sorted((node, before.prev))
            for writer in writes.writers(storages(source), start):
                if writer <= end and writer not in covered:
                    reason = f"{describe(writer)} changes an input of the {describe(node)} in place"
                    return Miss(f"{reason}, inside the match", writer, REFUSED)
    for writer in filter(written, match.nodes):
        if writer in match._kept:
            return Miss(f"the {describe(writer)} would write twice", writer, REFUSED)
        memory = set().union(*map(storages, written(writer)))
        memory &= set().union(*map(storages, inputs))
        node = first
        while memory and node < last:
            if node not in covered and any(memory & storages(n) for n in node.all_input_nodes):
                reason = f"{describe(node)} reads a tensor that the match changes in place"
                return Miss(f"{reason}, inside the match", node, REFUSED)
            node = node.next
    return None

"""What eager would share and save, noted before Inductor drops copies and merges values."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from fxgraft.graph import (
    is_backward,
    is_read_by_backward,
    is_tangent,
    results_of,
    updated_inputs,
    views_of,
    written,
)
from fxgraft_shields.copies import outputs_of
from fxgraft_shields.in_place import new_value, owner


@dataclass
class Origins:
    """Memory goes by the name of the node that owns it. An input keeps its name in both halves."""

    inputs: set[str] = field(default_factory=set)
    memory: dict[Hashable, str] = field(default_factory=dict)
    """That of each result."""
    saved: set[str] = field(default_factory=set)
    """What eager's backward reads. For an input that the forward writes, that is the new value."""
    cloned: set[str] = field(default_factory=set)
    """The inputs that the user's code has cloned."""
    written_late: set[str] = field(default_factory=set)
    """The inputs that the backward writes."""

    @classmethod
    def of(cls, graph: Graph) -> Origins:
        placeholders = graph.find_nodes(op="placeholder")
        inputs = [node for node in placeholders if not is_tangent(node)]
        updated = updated_inputs(graph)
        renamed = {new_value(write): node for node, write in updated.items() if write}

        def name(node: Node) -> str:
            return renamed.get(node, node).name

        outputs, results = outputs_of(graph), results_of(graph)
        found = cls({node.name for node in inputs})
        found.memory = {key: name(owner(outputs[at])) for at, key in results.items()}
        if len(inputs) < len(placeholders):
            known = [*inputs, *filter(None, renamed), *(owner(outputs[at]) for at in results)]
            found.saved = {name(node) for node in known if is_read_by_backward(node)}
            found.cloned = {node.name for node in inputs if _is_cloned(node)}
            late = (n for node in updated for n in _after_writes(node) if is_backward(n))
            found.written_late = {owner(target).name for n in late for target in written(n)}
        return found


def _after_writes(node: Node) -> list[Node]:
    """The users of an input, and those of a write's result, which is that input too."""
    return [*node.users, *(n for user in node.users if written(user) for n in user.users)]


def _is_cloned(node: Node) -> bool:
    return any(is_users_clone(user) for view in views_of(node) for user in view.users)


def is_users_clone(node: Node) -> bool:
    """Not one of those that torch traces for a reshape, or for a dropout that drops nothing."""
    calls = node.meta.get("source_fn_stack") or [("", "")]
    return (
        "clone" in str(node.target) and getattr(calls[-1][1], "__name__", calls[-1][1]) == "clone"
    )

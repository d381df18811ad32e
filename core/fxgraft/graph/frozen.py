"""A graph as plain data, which later edits cannot reach: to run it, list it or save it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from fxgraft.graph.snapshot import NodeState, Snapshot


@dataclass(frozen=True)
class Ref:
    """Stands for the node of this name among a call's arguments."""

    name: str


@dataclass(eq=False)
class FrozenNode:
    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any
    meta: dict[str, Any]

    @property
    def value(self) -> Any:
        return self.meta.get("val", self.meta.get("example_value"))

    def inputs(self) -> list[str]:
        names: list[str] = []
        fill((self.args, self.kwargs), names.append)
        return names

    def same_as(self, other: FrozenNode) -> bool:
        # By text, since == on symbolic sizes would add guards.
        return self is other or (
            (self.op, self.target) == (other.op, other.target)
            and repr((self.args, self.kwargs)) == repr((other.args, other.kwargs))
        )


@dataclass(eq=False)
class Frozen:
    calls: list[FrozenNode]
    members: dict[str, Any]
    """What ``get_attr`` and ``call_module`` name. The body of a higher-order op is a Frozen."""

    @property
    def placeholders(self) -> list[FrozenNode]:
        return [call for call in self.calls if call.op == "placeholder"]

    def bodies(self) -> dict[str, Frozen]:
        return {name: body for name, body in self.members.items() if isinstance(body, Frozen)}

    def walk(self) -> Iterator[FrozenNode]:
        """Every call, those in bodies too."""
        for body in self.bodies().values():
            yield from body.walk()
        yield from self.calls

    def thaw(self, substitute: Callable[[FrozenNode], Any] | None = None) -> GraphModule:
        """A new module. ``substitute`` gives each call's function; it then has no metadata."""
        graph, members = Graph(), dict(self.members)
        members |= {name: body.thaw(substitute) for name, body in self.bodies().items()}
        nodes: dict[str, Node] = {}
        for call in self.calls:
            op, target = call.op, call.target
            args, kwargs = fill((call.args, call.kwargs), nodes.__getitem__)
            if op == "placeholder" and substitute is not None:
                target, args = call.name, ()
            elif op in ("call_function", "call_method") and substitute is not None:
                op, target = "call_function", substitute(call)
            nodes[call.name] = graph.create_node(op, target, args, dict(kwargs), call.name)
            if substitute is None:
                nodes[call.name].meta = dict(call.meta)
        return GraphModule(members or torch.nn.Module(), graph)


def fill(arguments: Any, lookup: Callable[[str], Any]) -> Any:
    """``arguments``, with ``lookup(name)`` in the place of each Ref."""
    return map_aggregate(arguments, lambda a: lookup(a.name) if isinstance(a, Ref) else a)


class Freezer:
    """Freezes the states of one graph. They share the calls that they have in common."""

    def __init__(self) -> None:
        self._known: dict[Node, tuple[NodeState, FrozenNode]] = {}

    def __call__(self, gm: GraphModule) -> Frozen:
        calls = []
        for node in gm.graph.nodes:
            if node not in self._known or not self._known[node][0].same_call(node):
                state = NodeState.of(node)
                self._known[node] = state, _call(state, lambda n: Ref(n.name))
            calls.append(self._known[node][1])
        return Frozen(calls, _members(gm, calls, self))


def freeze_snapshot(snapshot: Snapshot) -> Frozen:
    """The graph as it was when the snapshot was taken."""
    states = snapshot.nodes
    calls = [_call(state, lambda n: Ref(states[n].name)) for state in states.values()]
    children = {child.gm: child for child in snapshot.children}

    def body(gm: GraphModule) -> Frozen:
        return freeze_snapshot(children.get(gm) or Snapshot(gm))

    return Frozen(calls, _members(snapshot.gm, calls, body))


def _call(state: NodeState, refer: Callable[[Node], Any]) -> FrozenNode:
    args, kwargs = map_arg((state.args, state.kwargs), refer)
    return FrozenNode(state.name, state.op, state.target, args, kwargs, state.meta)


def _members(
    gm: GraphModule, calls: list[FrozenNode], freeze: Callable[[GraphModule], Frozen]
) -> dict[str, Any]:
    names = dict.fromkeys(c.target for c in calls if c.op in ("get_attr", "call_module"))
    members = {name: operator.attrgetter(name)(gm) for name in names}
    return {name: freeze(m) if isinstance(m, GraphModule) else m for name, m in members.items()}

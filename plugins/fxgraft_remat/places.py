"""The place that each node had when recomputation was planned, kept for the later stages."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch.fx import Node

Role = Literal["forward", "draw", "backward", "copy"]
# Among the annotations, because Inductor hands those on to the nodes that replace a pattern.
_KEY = "remat_place"


class Place(NamedTuple):
    segment: int
    """Rises at each recomputation, and where a forward follows a backward."""
    position: int
    role: Role
    """A "draw" is a forward draw to be evaluated again from its seed."""


def of(node: Node) -> Place | None:
    found = (node.meta.get("custom") or {}).get(_KEY)
    return None if found is None else Place(*found)


def role(node: Node) -> Role | None:
    place = of(node)
    return None if place is None else place.role


def put(node: Node, place: Place) -> None:
    node.meta["custom"] = {**(node.meta.get("custom") or {}), _KEY: tuple(place)}


def in_model(node: Node) -> str:
    """The user's code that made ``node``, to end an error message with."""
    trace = (node.meta.get("stack_trace") or "").rstrip()
    return f"\nThe node {node.name} comes from:\n{trace}" if trace else ""

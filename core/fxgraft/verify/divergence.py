"""Finds the line at which a wrong change first shows, when it edited the graph in many places."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from fxgraft.graph.frozen import Frozen, FrozenNode
from fxgraft.graph.source import source_of
from fxgraft.verify.distance import distance, floor
from fxgraft.verify.rounding import replaced_calls

_PLAINLY = 8
"""How many times the floor a value in the middle of a graph must be off."""


def first_divergence(
    before: Frozen,
    after: Frozen,
    values: Callable[[Frozen, Collection[FrozenNode]], dict[FrozenNode, Any]],
) -> str:
    """``values`` runs a graph and gives the results of some of its calls."""
    olds, news = ({call.name: call for call in graph.calls} for graph in (before, after))
    replaced = replaced_calls(before, after)
    pairs: dict[FrozenNode, FrozenNode] = {}
    for old in (call for call in before.calls if call in replaced and call.name in news):
        new = news[old.name]
        pairs[old] = new
        if old.target == new.target and len(old.inputs()) == len(new.inputs()):
            # A user that was only pointed at another node says what stands for what.
            pairs |= {olds[a]: news[b] for a, b in zip(old.inputs(), new.inputs()) if a != b}
    expected, got = values(before, pairs), values(after, set(pairs.values()))
    for old in (call for call in before.calls if call in expected and pairs[call] in got):
        error = distance(expected[old], got[pairs[old]])
        # A name that was reused for another kind of value proves nothing.
        if error.worst > _PLAINLY * floor(expected[old]) and not isinstance(error.got, str):
            return source_of(old)  # type: ignore[arg-type]
    return ""

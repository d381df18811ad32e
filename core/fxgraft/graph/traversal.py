"""Walks and sorts anything that has dependencies: nodes, regions, passes, plugins."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

T = TypeVar("T", bound=Hashable)


def closure(start: Iterable[T], step: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """``start`` and all that ``step`` leads to, as an ordered set. It does not recurse."""
    found = dict.fromkeys(start)
    pending = list(found)
    while pending:
        for item in step(pending.pop()):
            if item not in found:
                found[item] = None
                pending.append(item)
    return found


def stable_order(items: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """Sort so that each item follows what it ``needs``, and otherwise keep the given order.

    A need that is not among the items counts as met. Raises ``graphlib.CycleError``.
    """
    given = list(items)
    position = {item: index for index, item in enumerate(given)}
    earlier = [[position[need] for need in needs(item) if need in position] for item in given]
    if all(need < index for index, found in enumerate(earlier) for need in found):
        return given
    sorter: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for item, found in zip(given, earlier):
        sorter.add(item, *map(given.__getitem__, found))
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for item in sorter.get_ready():
            heapq.heappush(ready, position[item])
        order.append(given[heapq.heappop(ready)])
        sorter.done(order[-1])
    return order

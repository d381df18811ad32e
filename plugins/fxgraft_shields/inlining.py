"""Which values read a tensor only when they are used, because Inductor inlines their work."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from fxgraft.graph import (
    closure,
    is_pointwise,
    is_tensor,
    is_view,
    numel,
    same_size,
    shape,
    unpacked,
)
from fxgraft.inductor.nodes import is_fusible
from fxgraft_shields.in_place import VIEW_WRITES, Path, is_foreach, step_of

_DEEPEST = 4
_UNROLLED = 8
"""Inductor stores the result of a reduction over this many elements or more."""


def inlined_readers(tensor: Node, before: Node, place: Path = ()) -> dict[Node, bool]:
    """``tensor`` and those values, each with whether its elements read only their own in ``place``.

    That is the view of the tensor that is to be written, by default all of it.
    """

    def step(state: tuple[Node, Path | None]) -> Iterator[tuple[Node, Path | None]]:
        source, path = state
        for user in (user for user in source.users if user < before):
            for result in _inlined_results(user, source):
                yield result, None if path is None else _path_after(user, result, source, path)

    start: tuple[Node, Path | None] = (tensor, ())
    states = closure([start], step)
    moved = {node for node, path in states if path != place}
    return {node: node not in moved for node, _ in states}


def _path_after(user: Node, result: Node, source: Node, path: Path) -> Path | None:
    """The view whose elements ``result`` reads, given that of ``source``. None if there is none."""
    if is_view(user):
        # Without a limit, a graph of many views could have exponentially many paths.
        return (step_of(result), *path) if len(path) < _DEEPEST else None
    if user.target in VIEW_WRITES and user.args[1] is source:
        return path[1:] if path[:1] == (step_of(user),) else None
    is_elementwise = user.target in VIEW_WRITES or is_foreach(user) or is_pointwise(user)
    return path if is_elementwise and same_size(shape(result), shape(source)) else None


def _inlined_results(user: Node, source: Node) -> list[Node]:
    items = [item for item in user.users if unpacked(item) is user and is_tensor(item)]
    if is_foreach(user):
        lists = [argument for argument in user.args if isinstance(argument, list)]
        at = {index for values in lists for index, node in enumerate(values) if node is source}
        return [item for item in items if not at or item.args[1] in at]
    results = [user] if is_tensor(user) else items
    if not (results and is_fusible(user)):
        return []
    is_reduction = torch.Tag.reduction in getattr(user.target, "tags", ())
    return [] if is_reduction and numel(source) >= _UNROLLED * numel(results[0]) else results

"""Which values read a tensor only when they are used, because Inductor inlines their work."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from fxgraft.graph import closure, is_pointwise, is_tensor, numel, same_size, shape, unpacked
from fxgraft.inductor.nodes import is_fusible
from fxgraft_shields.in_place import is_foreach

_UNROLLED = 8
"""Inductor stores the result of a reduction over this many elements or more."""


def inlined_readers(tensor: Node, before: Node) -> dict[Node, bool]:
    """``tensor`` and those values, each with whether it reads only the element in its own place."""

    def step(state: tuple[Node, bool]) -> Iterator[tuple[Node, bool]]:
        source, in_place = state
        for user in (user for user in source.users if user < before):
            for result in _inlined_results(user, source):
                is_elementwise = is_foreach(user) or is_pointwise(user)
                yield (
                    result,
                    in_place and is_elementwise and same_size(*map(shape, (result, source))),
                )

    states = closure([(tensor, True)], step)
    return {node: (node, False) not in states for node, _ in states}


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

"""Where a value keeps its rows, and how one op runs on some of them."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from fxgraft.answers import Refuse, Split
from fxgraft.graph import Effect, effect_of, is_tensor, packet, shape, size_key, unpacked, value

aten = torch.ops.aten
RESHAPES = (aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze)
FILLS = (aten.zeros, aten.ones, aten.full, aten.empty)
_DRAWS = (aten.native_dropout, aten.rand_like, aten.randn_like)
Ask = Callable[[Node, Mapping[Node, int]], Split | Refuse | None]


class Rows(NamedTuple):
    """The size of ``dim`` is ``outer`` times the number of rows times ``inner``."""

    dim: int
    outer: Any = 1
    inner: Any = 1


class Member(NamedTuple):
    """An op in a part. Its ``result`` is None if the parts' results are added up."""

    result: Rows | tuple[Rows | None, ...] | None
    inputs: Mapping[Node, Rows]
    """Those of which it takes a part. It takes any other whole."""


def sizes_of(node: Node) -> list[Any]:
    return [*map(size_key, shape(node))]


def reshaped(rows: Rows, old: Sequence[Any], new: Sequence[Any]) -> Rows | None:
    """None if the rows come to lie in several dimensions."""
    before = math.prod(old[: rows.dim]) * rows.outer
    after = rows.inner * math.prod(old[rows.dim + 1 :])
    for dim in range(len(new)):
        outer = _quotient(before, math.prod(new[:dim]))
        if outer is not None and (inner := _quotient(after, math.prod(new[dim + 1 :]))) is not None:
            return Rows(dim, outer, inner)
    return None


def _quotient(total: Any, factor: Any) -> Any:
    if isinstance(total, int) and isinstance(factor, int):
        return total // factor if factor and not total % factor else None
    result, rest = sympy.fraction(sympy.cancel(sympy.sympify(total) / factor))
    return None if rest != 1 else int(result) if result.is_Integer else result


class Rules:
    def __init__(self, ask: Ask, may_draw: bool) -> None:
        """With ``may_draw``, each part draws its own random numbers."""
        self._ask, self.may_draw = ask, may_draw
        self.refusals: dict[tuple[Node, Node, int], str] = {}
        """By the op, and the input and the dimension that it was asked about."""
        self._split = functools.cache(self._split)  # type: ignore[method-assign]

    def _split(self, node: Node, source: Node, dim: int) -> Split | None:
        if packet(node) in _DRAWS and self.may_draw:
            return Split(dim if is_tensor(node) else (dim, dim))
        if isinstance(answer := self._ask(node, {source: dim}), Split):
            return answer
        reason = answer.reason if answer else f"no plugin has a rule for {node.target}"
        self.refusals[node, source, dim] = reason
        return None

    def following(self, node: Node, source: Node, rows: Any) -> Member | None:
        """How ``node`` runs, given where this input has its rows."""
        if unpacked(node):
            own = rows[node.args[1]]
            return Member(own, {source: rows}) if own and is_tensor(node) else None
        if packet(node) in RESHAPES and node.target is not aten.view.dtype:
            found = reshaped(rows, sizes_of(source), sizes_of(node))
            return found and Member(found, {source: rows})
        if packet(node) in FILLS or not (split := self._split(node, source, rows.dim)):
            return None
        inputs = {other: rows._replace(dim=dim) for other, dim in split.inputs.items()}
        size, results = sizes_of(source)[rows.dim], value(node)
        if any(sizes_of(other)[own.dim] != size for other, own in inputs.items()):
            return None
        if split.output == "sum" and is_tensor(node):
            return Member(None, inputs | {source: rows})

        def holding(result: Any, dim: Any) -> Rows | None:
            has_it = isinstance(dim, int) and torch.is_tensor(result) and dim < result.dim()
            return (
                rows._replace(dim=dim) if has_it and size_key(result.shape[dim]) == size else None
            )

        if isinstance(split.output, tuple):
            each = tuple(map(holding, results, split.output))
            is_known = all(each[user.args[1]] for user in node.users if user.users)  # type: ignore[index]
            return Member(each, inputs | {source: rows}) if is_known else None
        found = holding(results, split.output)
        return found and Member(found, inputs | {source: rows})

    def making(self, node: Node, rows: Rows) -> Iterator[tuple[Node, Member]]:
        """How to compute just a part of this value: nothing, the node, or an op and its getitem."""
        source = next(iter(node.all_input_nodes), None)
        if unpacked(node) and source is not None:
            for found in self._ways(source, sizes_of(node)[rows.dim], rows):
                if found.result[node.args[1]] == rows:  # type: ignore[index]
                    yield from ((source, found), (node, Member(rows, {source: found.result})))  # type: ignore[dict-item]
                    return
        elif packet(node) in FILLS or (packet(node) is aten.expand and _repeats(node, rows.dim)):
            yield node, Member(rows, {})
        elif packet(node) in RESHAPES and node.target is not aten.view.dtype and source:
            if before := reshaped(rows, sizes_of(node), sizes_of(source)):
                yield node, Member(rows, {source: before})
        else:
            ways = self._ways(node, sizes_of(node)[rows.dim], rows)
            if way := next((way for way in ways if way.result == rows), None):
                yield node, way

    def effect_of(self, node: Node) -> Effect:
        return effect_of(node)

    def flood(
        self, seed: Node, rows: Rows, may_join: Callable[[Node], bool], ends: Container[Node] = ()
    ) -> dict[Node, Member]:
        """All ops that can run on these rows, from the seed on in both directions."""
        members: dict[Node, Member] = {}
        waiting, visited = deque([(seed, rows)]), set[Any]()

        def is_open(node: Node) -> bool:
            return node not in members and may_join(node)

        def add(node: Node, member: Member) -> None:
            members[node] = member
            waiting.extend([(node, member.result)] * (member.result is not None))  # type: ignore[list-item]
            waiting.extend(
                (source, own) for source, own in member.inputs.items() if is_tensor(source)
            )

        while waiting:
            if (item := waiting.popleft()) in visited or item[0] in ends:
                continue
            visited.add(item)
            node, rows = item
            if is_open(node) and all(is_open(n) for n, _ in self.making(node, rows)):
                for pair in self.making(node, rows):
                    add(*pair)
            if node not in members or members[node].result == rows:
                for user in filter(is_open, node.users):
                    if member := self.following(user, node, rows):
                        add(user, member)
        return members

    def _ways(self, node: Node, size: Any, rows: Rows) -> Iterator[Member]:
        for source in filter(is_tensor, node.all_input_nodes):
            for dim in (dim for dim, own in enumerate(sizes_of(source)) if own == size):
                if (found := self.following(node, source, rows._replace(dim=dim))) and found.result:
                    yield found


def _repeats(expand: Node, dim: int) -> bool:
    old = sizes_of(expand.all_input_nodes[0])
    return (own := dim - len(shape(expand)) + len(old)) < 0 or old[own] == 1

"""Finds the stretches of a forward whose rows are independent, and picks the best."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from fxgraft.backend.parts.aliases import WHOLE, base_of, root_of
from fxgraft.backend.parts.decompositions import VOCABULARY
from fxgraft.backend.parts.rows import FILLS, Member, Rows, Rules
from fxgraft.backend.parts.tracing import CAPTURED, ORIGIN
from fxgraft.graph import (
    Effect,
    closure,
    flops,
    guess_size,
    is_call,
    is_tensor,
    learns_a_size,
    nbytes,
    numel,
    packet,
    shape,
    size_hint,
    tensors,
    unpacked,
    written,
)
from fxgraft.graph.facts import has_learned_size

aten = torch.ops.aten
_LEAST_PART = 4 << 20
"""Of all the values that a part computes. Smaller ones cost more time than they save memory,
so only a small budget gets them."""
_WORTH_IT = 3
"""A stretch must compute this many times the bytes that enter and leave it."""
_SEEDS = 4
"""Rows are sought in the values that are at most this many times smaller than the largest."""
_LARGEST_UNCUT = 1200
"""In a graph with more ops, a stretch stays within one layer, which the others then share."""


@dataclass(eq=False)
class Stretch:
    count: Any
    """Of its rows."""
    members: dict[Node, Member]
    inside: int = 0
    crossing: int = 0
    parts: int = 1
    outputs: list[Node] = field(default_factory=list)
    is_wide: bool = False
    """Whether one of its values is far larger than any that enters or leaves, as in an MLP."""

    @property
    def gain(self) -> float:
        return self.inside * (1 - 1 / self.parts) - 2 * self.crossing


Limit = Callable[[Stretch], int]
"""The most parts that a stretch may have."""


class Finder:
    def __init__(
        self, graph: Graph, rules: Rules, layer_starts: Sequence[int], most: Limit, room: int
    ) -> None:
        """``layer_starts`` are places in the captured graph. ``room`` may be 0 for unknown."""
        self.rules, self._most = rules, most
        self._least = min(_LEAST_PART, max(_LEAST_PART // 8, room // 4 or _LEAST_PART))
        self.nodes = [node for node in graph.nodes if is_call(node) and tensors(node)]
        starts = layer_starts if len(self.nodes) > _LARGEST_UNCUT else ()
        self.window: dict[Node, tuple[int, int]] = {}
        """For each op, its layer, and how many ops that must keep their order are before it."""
        self.free: set[Node] = set()
        """What is cheaply made of integers alone, as a mask is. A part makes its own rows of it."""
        self.of_inputs: set[Node] = set()
        """The views and casts of inputs, which a part makes too. So gradients add up in fp32."""
        self.fixed = fixed = _fixed(graph)
        barriers = origin = 0
        for node in filter(is_call, graph.nodes):
            effect = rules.effect_of(node) & ~(Effect.OPAQUE | Effect.ASSERTS)
            effect &= ~Effect.RANDOM if rules.may_draw else effect
            barriers += (bool(effect) and not _draws_a_mask(node)) or learns_a_size(node)
            if not tensors(node):
                continue
            origin = node.meta.get(ORIGIN, origin)
            self.window[node] = bisect.bisect_right(starts, origin), barriers
            fixed.update([node] * (bool(effect) or learns_a_size(node)))
            sources = [n for n in node.all_input_nodes if tensors(n)]
            if not fixed.isdisjoint(sources):  # made later, it might see another value
                continue
            is_plain = all(n in self.free or (not is_call(n) and _is_integral(n)) for n in sources)
            is_cheap = not (CAPTURED in node.meta or rules.effect_of(node) or flops(node))
            if is_plain and is_cheap and node not in fixed:
                self.free.add(node)
            elif (
                (base_of(node) or packet(node) is aten._to_copy)
                and is_tensor(node)
                and node not in fixed
            ):
                is_given = all(n in self.of_inputs or not is_call(n) for n in sources)
                self.of_inputs.update([node] * is_given)
        self._widest: tuple[int, dict[Node, Member]] = (0, {})
        self._taken = fixed | self.free | self.of_inputs

    def stretches(self) -> list[Stretch]:
        layers: dict[int, list[Node]] = {}
        for node in self.nodes:
            layers.setdefault(self.window[node][0], []).append(node)
        return [stretch for nodes in layers.values() for stretch in self._of_layer(nodes)]

    def _of_layer(self, nodes: Sequence[Node]) -> Iterator[Stretch]:
        """The best, then the best of what is left. Each lies between its own two barriers."""
        open_ = [node for node in nodes if node not in self._taken and is_tensor(node)]
        weights = {node: self._weight(node) for node in open_}
        largest, seen, found = max(weights.values(), default=0), set[Any](), []
        for seed in sorted(open_, key=lambda node: -weights[node]):
            for dim in range(len(shape(seed))) if _SEEDS * weights[seed] >= largest else ():
                if guess_size(shape(seed)[dim]) > 1 and (seed, Rows(dim)) not in seen:
                    members = self.rules.flood(seed, Rows(dim), self._beside(seed), self.free)
                    seen |= {(node, member.result) for node, member in members.items()}
                    reach = (sum(map(nbytes, members)), members)
                    self._widest = max(self._widest, reach, key=lambda pair: pair[0])
                    found += self._stages(members, shape(seed)[dim], nodes)
        chosen: list[Stretch] = []
        for stretch in sorted(found, key=lambda stretch: -stretch.gain):
            if self._taken.isdisjoint(stretch.members) and not _would_loop(stretch, chosen):
                self._taken |= stretch.members.keys()
                chosen.append(stretch)
        return iter(chosen)

    def _weight(self, node: Node) -> int:
        """Its own bytes, or those of a mask that it reads."""
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        masks = (source for source in maker.all_input_nodes if source in self.free)
        return max([0 if base_of(node) else nbytes(node), *map(_stored_bytes, masks)])

    def _beside(self, seed: Node) -> Callable[[Node], bool]:
        return lambda node: self.window.get(node) == self.window[seed] and node not in self._taken

    def _stages(
        self, members: dict[Node, Member], count: Any, nodes: Sequence[Node]
    ) -> list[Stretch]:
        """A value that is needed whole is complete only after all parts. Its readers come later."""
        level: dict[Node, int] = {}
        stages: dict[int, dict[Node, Member]] = {}
        for node in nodes:
            own = members[node].inputs if node in members else {}
            level[node] = max(
                (
                    level.get(source, 0)
                    + (source in members and own.get(source, ...) != members[source].result)
                    for source in node.all_input_nodes
                    if tensors(source)
                ),
                default=0,
            )
        for node in (node for node in reversed(nodes) if node in members):
            if _may_wait(node, members):
                level[node] = min(level[user] for user in filter(_reads, node.users))
        for node in (node for node in nodes if node in members):
            stages.setdefault(level[node], {})[node] = members[node]
        found = (self._measured(Stretch(count, _trimmed(stage))) for stage in stages.values())
        return [
            s for s in found if s.parts > 1 and s.inside >= _WORTH_IT * s.crossing and s.gain > 0
        ]

    def _measured(self, stretch: Stretch) -> Stretch:
        members = stretch.members
        stretch.outputs = [n for n in members if any(map(_reads, n.users.keys() - members.keys()))]
        read = {
            s: s in m.inputs for n, m in members.items() for s in n.all_input_nodes if tensors(s)
        }
        outside = [source for source in read if source not in members]
        masks = {root_of(source) for source in outside if source in self.free and read[source]}
        made = [
            node for node in members if not base_of(node) and node.target is not operator.getitem
        ]
        stretch.inside = sum(map(nbytes, (*made, *masks))) - sum(map(nbytes, stretch.outputs))
        handed = {root_of(n) for n in outside if n not in self.free and n not in self.of_inputs}
        crossing = [*filter(is_call, handed), *stretch.outputs]
        if size_hint(stretch.count) is None:  # the rows may be so many that nothing else counts
            crossing = [*filter(has_learned_size, crossing)]
        stretch.crossing = sum(map(nbytes, crossing))
        ends = (*(n for n in outside if read[n] and n not in self.free), *stretch.outputs)
        widest = max(map(numel, (*made, *masks)), default=0)
        stretch.is_wide = all(2 * numel(root_of(node)) <= widest for node in ends)
        rows = guess_size(stretch.count) // (1 if isinstance(stretch.count, int) else 2)
        wanted = -(-stretch.inside // max(self._least, 2 * stretch.crossing))
        largest = max(map(nbytes, (*made, *masks)), default=0)  # a mask grows with the square
        wanted = max(wanted, largest // max(self._least, stretch.crossing // 2))
        parts = min(rows, self._most(stretch))
        if size_hint(stretch.count) is not None:  # else there may be any number of rows
            parts = min(parts, max(2, wanted)) if stretch.inside >= self._least // 2 else 1
        even = (n for n in range(parts, 3 * parts // 2 + 1) if guess_size(stretch.count) % n == 0)
        stretch.parts = next(even, parts) if isinstance(stretch.count, int) and parts else parts
        return stretch

    def obstacle(self) -> tuple[Node, str] | None:
        """The op that ends the widest set of rows at its largest value, and why."""
        members, found = self._widest[1], dict[Node, tuple[int, str]]()
        refused = {op: why for (op, _, _), why in self.rules.refusals.items()}
        for node, member in members.items():
            if member.result is None:
                if nbytes(node) >= _LEAST_PART // 16:  # a loss is no obstacle
                    found[node] = nbytes(node), f"{node.target} adds up all of them"
                continue
            dim, makers = (
                getattr(member.result, "dim", -1),
                {n: unpacked(n) or n for n in member.inputs},
            )
            ends = [(op, node, self.rules.refusals.get((op, node, dim))) for op in node.users]
            ends += [(op, source, refused.get(op)) for source, op in makers.items()]
            for op, between, why in ends:
                if op not in members and tensors(op) and (why or self.rules.effect_of(op)):
                    found[op] = nbytes(between), why or f"{op.target} must see all rows at once"
        worst = max(found, key=lambda node: found[node][0], default=None)
        return None if worst is None else (worst, found[worst][1])


def _reads(user: Node) -> bool:
    """A size can be had without its tensor, and a result that nothing takes need not be made."""
    is_unused = user.target is operator.getitem and not user.users
    return not (is_unused or isinstance(user.meta.get("val"), torch.SymInt))


def _may_wait(node: Node, members: dict[Node, Member]) -> bool:
    """Whether to run it in the stage that reads it, which then is handed no more bytes."""
    readers, rows = [*filter(_reads, node.users)], members[node].result
    if not (readers and is_tensor(node) and isinstance(rows, Rows)):
        return False
    sources = [source for source in node.all_input_nodes if source in members]
    is_inner = all(user in members and members[user].inputs.get(node) == rows for user in readers)
    return is_inner and all(map(is_tensor, sources)) and sum(map(nbytes, sources)) <= nbytes(node)


def _is_integral(node: Node) -> bool:
    return not any(x.is_floating_point() or x.is_complex() for x in tensors(node))


def _stored_bytes(node: Node) -> int:
    return nbytes(root_of(node))


def _draws_a_mask(node: Node) -> bool:
    """It reads nothing, so it keeps its place among the draws wherever the parts run."""
    return node.target is aten.native_dropout.default and packet(node.args[0]) is aten.empty_strided  # type: ignore[arg-type]


def _fixed(graph: Graph) -> set[Node]:
    """What stays whole: memory that is written, and logits with all that is made of them."""
    needed = (n for node in graph.nodes for n in (*written(node), *[node] * (WHOLE in node.meta)))
    changed = set(map(root_of, needed))
    weighted = [node for node in graph.nodes if is_call(node) and flops(node)]
    feeds_a_weight = closure(
        (s for n in weighted for s in n.all_input_nodes), lambda n: n.all_input_nodes
    )
    products = (
        n for n in weighted if n not in feeds_a_weight and packet(n) in (aten.mm, aten.addmm)
    )
    logits = closure(filter(_widens_to_a_vocabulary, products), lambda n: n.users)
    return {*logits, *(node for node in graph.nodes if root_of(node) in changed)}


def _widens_to_a_vocabulary(product: Node) -> bool:
    depth, width = map(guess_size, shape(product.args[-1]))  # type: ignore[arg-type]
    return width >= max(VOCABULARY, depth + 1)


def _trimmed(members: dict[Node, Member]) -> dict[Node, Member]:
    """A view at the end is as well taken of the whole. An op with several results keeps its own."""
    for node in reversed([*members]):
        is_last = members.keys().isdisjoint(node.users)
        is_view = base_of(node) and (node.target is not operator.getitem or not node.users)
        if is_last and (is_view or packet(node) in FILLS or not is_tensor(node)):
            del members[node]
    return members


def _would_loop(stretch: Stretch, chosen: Sequence[Stretch]) -> bool:
    """Whether it would both feed and follow the others, once each of those runs as one."""
    within = {node: other for other in chosen for node in other.members}
    last = max(max(each.members) for each in (stretch, *chosen))

    def after(node: Node) -> Iterator[Node]:
        yield from (user for user in node.users if not user > last and _reads(user))
        if node in within:
            yield from within[node].outputs

    outside = (
        u for n in stretch.outputs for u in n.users if u not in stretch.members and _reads(u)
    )
    return bool(chosen) and not stretch.members.keys().isdisjoint(closure(outside, after))

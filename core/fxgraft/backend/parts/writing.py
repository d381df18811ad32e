"""Writes a forward again with each stretch unrolled into its parts, as a captured graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from fxgraft.backend.parts.emitting import Emitter
from fxgraft.backend.parts.rows import FILLS, RESHAPES, Member, Rows
from fxgraft.backend.parts.stretches import Finder, Stretch
from fxgraft.backend.parts.tracing import CAPTURED, LABELS, ORIGIN, UNDER, is_plain, must_run
from fxgraft.backend.parts.volumes import in_halves
from fxgraft.backend.pieces.facts import example
from fxgraft.graph import (
    closure,
    flops,
    is_call,
    is_tensor,
    learns_a_size,
    nbytes,
    packet,
    shape,
    size_key,
    tensors,
    value,
)
from fxgraft.graph.calls import attribute
from fxgraft.graph.modes import Mode

aten = torch.ops.aten
_COPIED = 50
_FEW_BYTES = 4096
"""Larger results are added up after each part."""
_ROUNDINGS = 4
"""With more parts, what they share is handed over in fp32, so that its gradients add up in that."""


class Writer:
    def __init__(
        self, forward: GraphModule, captured: GraphModule, finder: Finder, *, is_cut: bool
    ) -> None:
        """``captured`` has the inputs, with their examples.

        If the graph ``is_cut`` afterwards, some operands are copied for the pieces.
        """
        self._is_cut = is_cut
        self._old, self._finder, self.out = forward.graph, finder, Emitter()
        self._call, self._size = self.out.call, self.out.size
        self._mode = Mode(torch.is_grad_enabled())
        inputs = (gm.graph.find_nodes(op="placeholder") for gm in (forward, captured))
        self._whole = {old: self.out.input(given) for old, given in zip(*inputs, strict=True)}
        weights = (
            old for old, new in self._whole.items() if getattr(example(new), "requires_grad", 0)
        )
        self._trained = set(closure(weights, lambda node: node.users))
        self.parts: list[list[Node]] = []
        """The nodes of each."""

    def write(self, stretches: Sequence[Stretch]) -> None:
        """The ops have been cast already, so autocast is off for them."""
        with self.out.under(self._mode, Mode.current()):
            layer = 0
            for item in self._in_order(stretches):
                first = next(iter(item.members)) if isinstance(item, Stretch) else item
                now = self._finder.window.get(first, (layer,))[0]
                self.out.is_at_a_cut, layer = self.out.is_at_a_cut or now > layer, max(now, layer)
                self._unroll(item) if isinstance(item, Stretch) else self._get(item)
        self.out.graph.output(tuple(map_arg(self._old.output_node().args[0], self._get)))  # type: ignore[arg-type]

    def _in_order(self, stretches: Sequence[Stretch]) -> Iterator[Node | Stretch]:
        """Each op with an effect, and each result, after all that it needs and in its own order."""
        within = {node: stretch for stretch in stretches for node in stretch.members}
        done: set[Any] = set(self._whole)
        needed = {*self._old.output_node().all_input_nodes}
        for node in reversed(self._old.nodes):
            if is_call(node) and (node in needed or must_run(node)):
                needed.update([node], () if _is_size(node) else node.all_input_nodes)
        for node in (n for n in self._old.nodes if n in needed and not self._is_made_anew(n)):
            waiting: list[Any] = [within.get(node, node)]
            while waiting:
                item = waiting[-1]
                nodes = item.members if isinstance(item, Stretch) else [item]
                sources = (within.get(s, s) for n in nodes for s in self._sources(n))
                missing = [s for s in dict.fromkeys(sources) if s is not item and s not in done]
                waiting += reversed(missing)
                if not missing and waiting.pop() not in done:
                    done.add(item)
                    yield item

    def _sources(self, node: Node) -> Iterator[Node]:
        for source in node.all_input_nodes:
            if not self._is_made_anew(source):
                yield source
            elif tensors(source) and source not in self._finder.free:
                yield from self._sources(source)

    def _is_made_anew(self, node: Node) -> bool:
        """Where it is wanted: a size, a mask, or a view or a cast of an input."""
        if not is_call(node) or node in self._finder.fixed:
            return False
        return _is_size(node) or node in self._finder.free or node in self._finder.of_inputs

    def _copy(
        self, node: Node, get: Callable[[Node], Any], rows: Any = None, count: Any = 0
    ) -> Any:
        """With ``rows``, its result has ``count`` of them."""
        if node.op == "get_attr":
            body = self.out.graph.create_node("get_attr", node.target)
            body.meta["example_value"] = attribute(node)
            return body
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), get)
        target: Any = node.target
        if ORIGIN in node.meta:
            self.out.labels = {key: node.meta[key] for key in LABELS if key in node.meta}
        is_reshape = packet(node) in RESHAPES and target is not aten.view.dtype
        if isinstance(rows, Rows) and (is_reshape or packet(node) in (*FILLS, aten.expand)):
            sizes = [*shape(node)]
            sizes[rows.dim] = self._factor(rows.outer) * count * self._factor(rows.inner)
            place = int(packet(node) not in FILLS)
            args = (*args[:place], [*map(self._size, sizes)], *args[place + 1 :] * (not is_reshape))  # type: ignore[index]
            target = aten.reshape.default if is_reshape else target
        elif (
            packet(node) in (aten.view, aten._unsafe_view)
            and is_reshape
            and node not in self._finder.fixed
        ):
            target = aten.reshape.default  # what was joined from parts may have other strides
        if target is aten.convolution.default and rows and (halved := in_halves(self._call, *args)):
            return halved
        with self.out.under(node.meta.get(UNDER, self._mode), self._mode):
            new = self._call(target, *args, **kwargs)  # type: ignore[arg-type]
        if learns_a_size(node):
            self.out.learn(new, node)
        return new

    def _factor(self, expression: Any) -> Any:
        return expression if isinstance(expression, int) else example(self._size(expression))

    def _get(self, node: Node) -> Any:
        if _is_size(node):
            return self._size(value(node))
        if node not in self._whole:
            self._whole[node] = self._copy(node, self._get)
        return self._whole[node]

    def _unroll(self, stretch: Stretch) -> None:
        total, parts = stretch.count, stretch.parts
        size = -(-total // parts) if isinstance(total, int) else total // parts
        parts = -(-total // size) if isinstance(total, int) else parts
        counts, members = [*[size] * (parts - 1), total - (parts - 1) * size], stretch.members
        unsaved = self._unsaved_weights(stretch) if self._is_cut else ()
        originals = {weight: self._whole[weight] for weight in unsaved}
        self._whole |= {old: self._call(aten.clone.default, new) for old, new in originals.items()}
        anew: dict[tuple[Node, Any], Member] = {}
        slices: dict[tuple[Node, Any], list[Node]] = {}
        widened: dict[Node, Node] = {}
        waiting = [
            pair for n, m in members.items() for pair in _operands(n, m) if pair[0] not in members
        ]
        for node, rows in waiting:
            if (node, rows) in anew or (node, rows) in slices:
                continue
            if (member := self._own_way(node, rows, stretch)) is not None:
                anew[node, rows] = member
                waiting += _operands(node, member)
            elif rows is None:
                whole = self._get(node)
                if parts > _ROUNDINGS and node not in widened and _has_a_narrow_gradient(whole):
                    widened[node] = self._call(aten.to.dtype, whole, torch.float32)
            else:
                slices[node, rows] = self._sliced(node, rows, total, counts)
        results: dict[Node, list[Node]] = {node: [] for node in stretch.outputs}
        for index, count in enumerate(counts):
            self.out.is_at_a_cut = True
            local = {key: each[index] for key, each in slices.items()}

            def make(node: Node, member: Member, count: Any = count, local: Any = local) -> Node:
                def get(source: Node) -> Any:
                    key = source, member.inputs.get(source)
                    if key not in local and key in anew:
                        local[key] = make(source, anew[key])
                    elif key not in local and source in widened:
                        local[key] = self._call(aten.to.dtype, widened[source], value(source).dtype)
                    return local[key] if key in local else self._get(source)

                if CAPTURED in node.meta and member.inputs:
                    shapes = {source: example(get(source)).shape for source in member.inputs}
                    self._finder.rules.confirm(node, member, shapes)  # type: ignore[attr-defined]
                return self._copy(node, get, member.result, count)

            before = self.out.graph._root.prev
            for node, member in members.items():
                local[node, member.result] = make(node, member)
            self.parts.append(
                [*itertools.takewhile(before.__lt__, reversed(self.out.graph.nodes))][::-1]
            )
            self.out.is_at_a_cut = True
            for node, found in results.items():
                found.append(local[node, members[node].result])
                if members[node].result is None and len(found) > 1 and nbytes(node) > _FEW_BYTES:
                    found[:] = [self._sum(found)]
        for node, found in results.items():
            rows = members[node].result
            if isinstance(rows, Rows):
                self._whole[node] = self._joined(node, rows, found, counts)
            else:
                total = self._sum(found)
                self._whole[node] = self._call(aten.to.dtype, total, value(node).dtype)
        self._whole |= originals
        self.out.is_at_a_cut = False

    def _unsaved_weights(self, stretch: Stretch) -> Iterator[Node]:
        """Eager's backward does not read a first layer's weight, so a caller may write it.

        A part that runs again needs it as it was, and one small copy serves them all.
        """
        for node, member in stretch.members.items():
            if flops(node) and node in self._trained and self._trained.isdisjoint(member.inputs):
                for source in node.all_input_nodes if member.inputs else ():
                    while is_call(source) and source in self._finder.of_inputs:
                        source = source.all_input_nodes[0]
                    is_small = _COPIED * nbytes(source) <= stretch.inside
                    if (
                        not is_call(source)
                        and is_tensor(source)
                        and source in self._trained
                        and is_small
                    ):
                        yield source

    def _own_way(self, node: Node, rows: Rows | None, stretch: Stretch) -> Member | None:
        """How each part makes this operand for itself, if it should."""
        if not (is_tensor(node) and self._is_made_anew(node)) or node.target is operator.getitem:
            return None
        if rows is None:  # each part might save its own copy of a mask's keys
            is_shared = node in self._finder.free and nbytes(node) <= stretch.crossing
            return None if is_shared else Member(None, {})
        ways = dict(self._finder.rules.making(node, rows))
        return ways.get(node) if node in self._finder.free else None

    def _sum(self, terms: Sequence[Node]) -> Node:
        """Of 16-bit results, in fp32."""
        dtype = example(terms[0]).dtype
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        total = self._call(aten.to.dtype, terms[0], wide) if wide != dtype else terms[0]
        for term in terms[1:]:
            total = self._call(aten.add.Tensor, total, term)
        return total

    def _sliced(self, node: Node, rows: Rows, total: Any, counts: Sequence[Any]) -> list[Node]:
        """Copies, if it needs a gradient: autograd would pad each view's to the whole size."""
        whole, dim, outer, inner = self._get(node), rows.dim, *map(self._factor, rows[1:])
        if is_grouped := size_key(outer) != 1:
            whole = self._call(
                aten.unflatten.int, whole, dim, [self._size(outer), self._size(total * inner)]
            )
        sizes = [self._size(count * inner) for count in counts]
        split = self._call(aten.split_with_sizes.default, whole, sizes, dim + is_grouped)
        found = [self._call(operator.getitem, split, index) for index in range(len(counts))]
        if (self._is_cut and example(whole).requires_grad) or is_grouped:
            found = [self._call(aten.clone.default, part) for part in found]
        return (
            [self._call(aten.flatten.using_ints, p, dim, dim + 1) for p in found]
            if is_grouped
            else found
        )

    def _joined(self, node: Node, rows: Rows, parts: Sequence[Node], counts: Sequence[Any]) -> Node:
        dim, outer, inner = rows.dim, *map(self._factor, rows[1:])
        if size_key(outer) == 1:
            whole = self._call(aten.cat.default, list(parts), dim)
        else:
            sizes = ([self._size(outer), self._size(count * inner)] for count in counts)
            grouped = [self._call(aten.unflatten.int, p, dim, s) for p, s in zip(parts, sizes)]
            whole = self._call(aten.cat.default, grouped, dim + 1)
            whole = self._call(aten.flatten.using_ints, whole, dim, dim + 1)
        wanted = value(node)
        order = list(torch.empty_like(wanted).dim_order())
        if list(example(whole).dim_order()) == order:
            return whole
        dense = self._call(aten.contiguous.default, self._call(aten.permute.default, whole, order))
        return self._call(aten.permute.default, dense, [*map(order.index, range(len(order)))])


def _is_size(node: Node) -> bool:
    """One that can be computed from its symbols."""
    is_computed = is_call(node) and not (learns_a_size(node) or CAPTURED in node.meta)
    return is_computed and isinstance(value(node), (int, torch.SymInt))


def _has_a_narrow_gradient(node: Node) -> bool:
    is_trained = torch.is_tensor(x := example(node)) and x.requires_grad and is_plain(x)
    return is_trained and x.dtype.itemsize == 2


def _operands(node: Node, member: Member) -> list[tuple[Node, Any]]:
    """Each input that is no size, with its rows if the node takes a part of it."""
    sources = [n for n in node.all_input_nodes if not isinstance(value(n), (int, torch.SymInt))]
    return [(n, member.inputs.get(n)) for n in sources]

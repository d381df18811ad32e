"""Works out how one node runs on a block of rows, from an input's layout or from its result's.

Reshapes and slices of the rows are placed here. For any other op the plugins are asked, through
``propagate_chunk``. ``rows`` opens with a worked example.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.fx import Node

import fxgraft
from fxgraft.graph import (
    arguments,
    guess_size,
    is_pointwise,
    is_tensor,
    packet,
    same_size,
    shape,
    value,
)
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.plan.rows import PICKS, Layout, Order, is_partial, permuted, picked, sliced
from fxgraft_chunking.rules.families import RESHAPES, aten
from fxgraft_chunking.rules.scale_rules import is_zero
from fxgraft_chunking.runtime import ops


@dataclass(frozen=True)
class Operand:
    """How a tensor lines up with the grid of rows that an op works on."""

    dims: tuple[int | None, ...]
    """Its dimension for each axis of the grid; None where it is broadcast."""
    grid: tuple[Any, ...] = field(compare=False)
    order: Order | None
    inner: int
    """As in ``Layout``."""
    holder: int
    """The dimension in which the op wants the block's ``n`` rows."""

    @classmethod
    def of(cls, layout: Layout, sizes: Sequence[Any]) -> Operand:
        return cls(layout.dims, layout.grid(sizes), layout.order, layout.inner, layout.dims[-1])

    @property
    def layout(self) -> Layout | None:
        """None if it is broadcast, and so has no rows of its own along some axis."""
        dims = [dim for dim in self.dims if dim is not None]
        axes = sorted(range(len(dims)), key=dims.__getitem__)
        if len(dims) != len(self.dims) or (self.inner != 1 and axes != sorted(axes)):
            return None
        return Layout(tuple(sorted(dims)), permuted(self.order, self.grid, axes), self.inner)


@dataclass
class Placement:
    """Inputs that are not listed are passed whole."""

    inputs: dict[Node, Operand]
    result: Any
    """An Operand, the name of a join, or a tuple of these for an op with several results."""
    kind: Literal["call", "reshape", "slice", "merge"] = "call"
    """A "merge" puts some rows back among the others, as ``slice_scatter`` does."""


class Placer:
    def __init__(self, ctx: fxgraft.Context) -> None:
        self._ctx = ctx

    def from_inputs(self, node: Node, known: Mapping[Node, Layout]) -> Placement:
        """Place ``node``, given the layouts of some of its inputs. Raises Declined."""
        source, layout = next(iter(known.items()))
        if placement := _place_row_move(node, source, layout):
            return placement
        anchor = Operand.of(layout, shape(source))
        if node.target is ops.max_and_sum:
            return Placement({source: anchor}, "logsumexp")
        same_rows = {
            other: known[other]
            for other in known
            if known[other].order == layout.order
            and same_size(known[other].grid(shape(other)), anchor.grid)
        }
        questions = [
            {other: its.dims[axis] for other, its in same_rows.items()}
            for axis in range(len(layout.dims))
        ]
        return _combine(node, anchor, [(q, self._ask(node, q)) for q in questions])

    def from_result(self, node: Node, layout: Layout) -> Placement | None:
        """Place ``node`` so that its result has ``layout``, if some split of its inputs does."""
        try:
            if placement := _place_row_move(node, node, layout):
                return placement
            answers = [self._probe(node, dim) for dim in layout.dims]
            return _combine(node, Operand.of(layout, shape(node)), answers)
        except Declined:
            return None

    def _probe(self, node: Node, dim: int) -> tuple[dict[Node, int], fxgraft.Split]:
        """Rules work from the inputs, so try theirs until one splits the result along ``dim``."""
        for source in filter(is_tensor, node.all_input_nodes):
            for candidate, size in enumerate(shape(source)):
                if same_size([size], [shape(node)[dim]]):
                    try:
                        split = self._ask(node, {source: candidate})
                    except Declined:
                        continue
                    if split.output in (dim, dim - len(shape(node))):
                        return {source: candidate}, split
        if packet(node) in (aten.full, aten.expand):  # the same in every row
            return {}, fxgraft.Split(dim)
        raise Declined("no split of its inputs gives this one", node)

    def _ask(self, node: Node, splits: Mapping[Node, int]) -> fxgraft.Split:
        while answer := self._ctx.ask("propagate_chunk", quiet=True, node=node, splits=splits):
            if isinstance(answer.value, fxgraft.Refuse):
                raise Declined(answer.value.reason, node, by=answer.plugin)
            if not (fault := _fault(node, splits, answer.value)):
                return answer.value
            self._ctx.reject(answer, f"propagate_chunk for {node.target}: {fault}", node)
        raise Declined(
            f"{node.target} has no chunk rule. A plugin can give it one by implementing "
            "propagate_chunk, and propagate_scale for its backward",
            node,
        )


def _results(node: Node) -> list[Any]:
    return [value(node)] if is_tensor(node) else list(value(node) or ())


def _outputs(split: fxgraft.Split) -> tuple[Any, ...]:
    return split.output if isinstance(split.output, tuple) else (split.output,)


def _fault(node: Node, splits: Mapping[Node, int], split: fxgraft.Split) -> str | None:
    """What is wrong with a plugin's answer, as far as shapes can tell."""
    source, dim = next(iter(splits.items()))
    results, outputs = _results(node), _outputs(split)
    if len(results) != len(outputs):
        return f"the op has {len(results)} results, and the Split describes {len(outputs)}"
    if not all(other in node.all_input_nodes for other in split.inputs):
        return "the Split names a node that is not an input"
    claims = [(value(other), claimed) for other, claimed in split.inputs.items()]
    for tensor, claimed in [*claims, *zip(results, outputs)]:
        if isinstance(claimed, int) and tensor is not None:
            sizes = tuple(getattr(tensor, "shape", ()))
            in_range = -len(sizes) <= claimed < len(sizes)
            if not in_range or not same_size([sizes[claimed]], [shape(source)[dim]]):
                return f"dimension {claimed} of {list(sizes)} does not hold the rows"
    return None


def _combine(
    node: Node, anchor: Operand, answers: Sequence[tuple[Mapping[Node, int], fxgraft.Split]]
) -> Placement:
    """Merge the answers for each axis. An op that splits along each splits along all at once."""

    def operand(dims: Sequence[int | None], rank: int, holder: int | None = None) -> Operand:
        held = tuple(None if dim is None else dim % rank for dim in dims)
        holder = held[-1] if holder is None else holder
        assert holder is not None
        return Operand(held, anchor.grid, anchor.order, anchor.inner, holder)

    results: list[Any] = []
    for tensor, parts in zip(_results(node), zip(*(_outputs(split) for _, split in answers))):
        if tensor is None or (len(set(parts)) == 1 and isinstance(parts[0], str)):
            results.append(parts[0] if tensor is not None else None)
        elif all(isinstance(part, int) for part in parts) and len(set(parts)) == len(parts):
            results.append(operand(parts, tensor.ndim))
        else:
            raise Declined(f"{node.target} reduces over only some of the rows", node)
        if isinstance(results[-1], Operand) and results[-1].layout is None:
            raise Declined(f"{node.target} reorders rows that were flattened", node)
    maskable = packet(node) in (aten.sum, aten.amax, aten.amin, aten.mm, aten.bmm)
    if any(isinstance(r, str) for r in results) and is_partial(anchor.order) and not maskable:
        raise Declined(f"{node.target} reduces over a slice of the rows", node)

    sliced_along = [{**split.inputs, **asked} for asked, split in answers]
    inputs = {}
    for source in node.all_input_nodes:
        dims = [along.get(source) for along in sliced_along]
        if all(dim is None for dim in dims):
            continue
        rank, holder = len(shape(source)), None
        if None in dims and not (is_pointwise(node) or packet(node) is aten.expand):
            raise Declined(f"an input of {node.target} follows only some of the rows", node)
        if dims[-1] is None:
            holder = results[0].holder - len(shape(node)) + rank
            if holder < 0 or anchor.inner != 1:
                raise Declined(f"an input of {node.target} follows only some of the rows", node)
        inputs[source] = operand(dims, rank, holder)
    return Placement(inputs, results[0] if is_tensor(node) else tuple(results))


def _place_row_move(node: Node, known: Node, layout: Layout) -> Placement | None:
    """Place an op that moves rows, given the layout of ``known``: itself, or an input."""
    if node.target is operator.getitem:
        return None
    if packet(node) in RESHAPES and node.target is not aten.view.dtype:
        source = node.all_input_nodes[0]
        other = source if known is node else node
        derived = layout.reshaped(shape(known), shape(other))
        if derived is None:
            raise Declined(f"{node.target} mixes the rows with another dimension", node)
        operands = {
            known: Operand.of(layout, shape(known)),
            other: Operand.of(derived, shape(other)),
        }
        return Placement({source: operands[source]}, operands[node], "reshape")
    if packet(node) in (aten.index, aten.index_put, aten._unsafe_index_put):
        return _place_pick(node, known, layout)
    if packet(node) not in (aten.slice, aten.slice_scatter):
        return None

    named = arguments(node)
    is_merge = packet(node) is aten.slice_scatter
    whole, part = named["self"], named["src"] if is_merge else node
    dim = named["dim"] % len(shape(whole))
    start = 0 if named["start"] is None else value(named["start"])
    if guess_size(start) < 0:
        start = start + shape(whole)[dim] if guess_size(start + shape(whole)[dim]) > 0 else 0
    length, step = shape(part)[dim], value(named["step"])

    outer = layout
    if known is part and not same_size(shape(part), shape(whole)):
        # A slice of length 1 has dropped its dimension from the layout.
        dims = tuple(sorted({*layout.dims, dim})) if guess_size(length) == 1 else layout.dims
        if dim not in dims:
            return None
        outer = Layout(dims, layout.order.parent if layout.order else None, layout.inner)
    if dim not in outer.dims:
        return None
    order = sliced(
        outer.order, outer.grid(shape(whole)), outer.dims.index(dim), start, step, length
    )
    dims = tuple(d for d in outer.dims if guess_size(shape(part)[d]) != 1)
    inner = Layout(dims, order, outer.inner)
    if known is part and inner != layout and dim not in layout.dims:
        return None
    if (
        not dims
        or (outer.inner != 1 and order != outer.order)
        or (known is part and inner != layout)
    ):
        raise Declined(f"{node.target} picks rows in a way that chunks cannot follow", node)

    around, piece = Operand.of(outer, shape(whole)), Operand.of(inner, shape(part))
    if not is_merge:
        return Placement({whole: around}, piece, "slice")
    if whole is part:
        return Placement({whole: around}, around, "reshape")
    return Placement({whole: around, part: piece}, around, "merge")


def _place_pick(node: Node, known: Node, layout: Layout) -> Placement | None:
    """Place an op that takes listed rows, or puts them back. See ``emit.picks``."""
    named = arguments(node)
    whole, part, (picks, *others) = named["self"], named.get("values", node), named["indices"]
    if others or picks is None or PICKS not in picks.meta or layout != Layout((0,), layout.order):
        return None
    if part is not node and (known is picks or (named["accumulate"] and not is_zero(whole))):
        return None
    outer = Layout((0,), layout.order.parent) if known is part and layout.order else layout
    inner = Layout((0,), picked(outer.order, shape(whole)[0], picks))
    if known is part and inner != layout:
        return None
    around, piece = Operand.of(outer, shape(whole)), Operand.of(inner, shape(part))
    if part is node:
        return Placement({whole: around}, piece, "slice")
    return Placement({whole: around, part: piece}, around, "merge")

"""Translates a loop's members into a program on one block of rows, and gathers its inputs.

Between the graph and the loop, a value with rows travels as ``[base rows, inner, other dims]``.
Inside the loop it keeps its own rank: the last row dimension holds the block's rows, and the
others have size 1. So ops keep their ``dim`` arguments, and only shapes are rewritten.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from fxgraft.inductor.nodes import guess_size
from fxgraft.inductor.sizes import size_key
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.editor import Editor, inverse
from fxgraft_chunking.emit.trial import BadStep, try_on_fakes
from fxgraft_chunking.nodes import arguments, aten, is_pointwise, is_tensor, packet, shape, value
from fxgraft_chunking.plan.placement import Operand
from fxgraft_chunking.plan.region import Region
from fxgraft_chunking.plan.rows import Layout, Order, from_base, is_partial, to_base
from fxgraft_chunking.rules.scale_rules import is_zero
from fxgraft_chunking.runtime.program import (
    LEFT_TRANSPOSED,
    Program,
    Ref,
    Result,
    Rows,
    Size,
    Step,
    op_name,
)

_TRIAL_ROWS = (2, 3, 1)
"""A wrong size can equal one of these by chance, or broadcast with 1, but cannot fit all three."""


class Body:
    def __init__(
        self,
        editor: Editor,
        region: Region,
        members: Sequence[Node],
        stand_ins: Mapping[Node, Node],
    ) -> None:
        """``stand_ins`` replaces inputs of the loop by other nodes of the same shape."""
        self.program = Program()
        self.tensors: list[Node] = []
        self.sizes: list[Any] = []
        self._editor, self._region, self._stand_ins = editor, region, stand_ins
        self._values: dict[Node, Ref] = {}
        self._inputs: dict[Any, Ref] = {}
        self._origins: dict[int, Node] = {}
        """For each step, the member that it helps to compute."""
        for node in members:
            first = len(self.program.steps)
            self._values[node] = self._translate(node)
            self._origins |= dict.fromkeys(range(first, len(self.program.steps)), node)
        if not any(step.op == "block" for step in self.program.steps):
            self._held_rows(None)  # a loop learns its device and its rows from a block

    def export(self, node: Node, dtype: torch.dtype, exact: bool) -> None:
        """Make a member the loop's next result."""
        block, layout = self._values[node], self._region.layouts.get(node)
        if layout is None:
            join, sizes = self._region.members[node].result, list(shape(node))
        else:
            order, sizes = _travelling(layout.dims, layout.inner, shape(node))
            if order == [1, 0] and layout == Layout((1,), layout.order):
                block = self._transposed(block)
            elif layout != Layout((0,), layout.order):
                block = self._call(aten.permute.default, block, order)
                block = self._call(aten.reshape.default, block, [Rows(), *map(self._size, sizes)])
            join = "rows"
        stored = [self._size(size) for size in sizes]
        self.program.results.append(Result(block.step, join, stored, dtype, exact))

    def check(self) -> None:
        """Run the program on fake tensors, and decline if a step fails or a result is misshapen."""
        sizes = [guess_size(size) for size in self.sizes]
        examples = [value(node) for node in self.tensors]
        for rows in _TRIAL_ROWS:
            try:
                try_on_fakes(self.program, examples, sizes, rows)
            except BadStep as error:
                node = self._origins.get(error.step, self._region.seed)
                reason = f"its loop cannot run on a chunk of {rows} rows: {error}"
                raise Declined(reason, node) from error

    def restore(self, node: Node, travelled: Node) -> Node:
        """In the graph: the loop's result for ``node``, back in that node's shape."""
        editor, layout = self._editor, self._region.layouts.get(node)
        if layout is not None:
            order, _ = _travelling(layout.dims, layout.inner, shape(node))
            travelled = from_base(editor, layout.order, travelled)
            travelled = editor.reshape(travelled, [shape(node)[dim] for dim in order])
            travelled = editor.permute(travelled, inverse(order))
        return editor.laid_out_like(travelled, node)

    def _translate(self, node: Node) -> Ref:
        placement = self._region.members[node]
        result = placement.result
        if node.target is operator.getitem:
            block = self._call(node.target, self._values[node.all_input_nodes[0]], node.args[1])
            return self._settled(block, result)
        blocks = {
            source: self._block(source, node, use) for source, use in placement.inputs.items()
        }
        if placement.kind == "reshape":
            [block] = blocks.values()
            return self._call(aten.reshape.default, block, self._shape(shape(node), result))
        if placement.kind == "slice":
            [(source, block)] = blocks.items()
            return self._moved(block, placement.inputs[source].holder, result.holder)
        if placement.kind == "merge":
            (_, base), (part, block) = ((arg, blocks[arg]) for arg in node.args[:2])  # type: ignore[index]
            piece = placement.inputs[part]  # type: ignore[index]
            block = self._moved(block, piece.holder, result.holder)
            block = self._call(aten._to_copy.default, block, dtype=value(node).dtype)
            mask = self._mask(piece.order, result, len(shape(node)))
            return self._call(aten.where.self, mask, block, base)
        if isinstance(result, str):
            blocks = {s: self._masked(b, s, placement.inputs[s], result) for s, b in blocks.items()}
        return self._settled(self._apply(node, blocks, result), result)

    def _apply(self, node: Node, blocks: Mapping[Node, Ref], result: Any) -> Ref:
        op: Any = node.target
        scalars = [arg for arg in node.args if isinstance(arg, Node) and not is_tensor(arg)]
        if scalars and is_pointwise(node):
            # As tensors they can change between calls, like a mean's divisor, with no recompile.
            op, blocks = packet(node), {**blocks, **{s: self._scalar(s, node) for s in scalars}}
        args: Any
        args, kwargs = node.args, dict(node.kwargs)
        names = [spec.name for spec in node.target._schema.arguments]  # type: ignore[union-attr]
        if "size" in names[: len(args)] and isinstance(result, Operand):
            position = names.index("size")
            args = (*args[:position], self._shape(shape(node), result), *args[position + 1 :])
        if packet(node) is aten.sum and result == "sum" and value(node).dtype.itemsize == 2:
            kwargs["dtype"] = torch.float32 if value(node).dtype.is_floating_point else None
        args, kwargs = tree_map_only(
            Node, lambda n: blocks.get(n) or self._whole(n), (args, kwargs)
        )

        if op is aten.mm.default:
            return self._matmul(args[0], args[1], result)
        if packet(node) in (aten.scatter, aten.scatter_add) and (hit := self._one_hot(node, args)):
            return hit
        return self._call(op, *args, **kwargs)

    def _matmul(self, left: Ref, right: Ref, result: Any) -> Ref:
        """Spelt so that operands and product have their rows first, as the loop's buffers do."""
        if result == "sum":
            return self._call(LEFT_TRANSPOSED, self._transposed(left), right)
        if result.holder == 0:
            return self._call(aten.mm.default, left, right)
        product = self._call(aten.mm.default, self._transposed(right), self._transposed(left))
        return self._transposed(product)

    def _transposed(self, matrix: Ref) -> Ref:
        step = self.program.steps[matrix.step]
        if step.op == "aten.permute.default" and list(step.args[1]) == [1, 0]:
            return step.args[0]
        return self._call(aten.permute.default, matrix, [1, 0])

    def _one_hot(self, node: Node, args: Sequence[Any]) -> Ref | None:
        """Write a scatter of one entry per row into zeros as a comparison, which fuses."""
        named = arguments(node)
        rank, dim = len(shape(node)), named["dim"] % len(shape(node))
        expected = [1 if d == dim else size_key(size) for d, size in enumerate(shape(node))]
        operands: list[Any] = [named["index"], *filter(is_tensor, [named.get("src")])]
        if len(args) != 4 or node.kwargs or not is_zero(named["self"]):
            return None
        if any([size_key(size) for size in shape(n)] != expected for n in operands):
            return None
        width, device = self._size(shape(node)[dim]), value(node).device
        columns = self._call(aten.arange.default, width, dtype=torch.int32, device=device)
        columns = self._call(aten.reshape.default, columns, _along(dim, rank, -1))
        index = self._call(aten._to_copy.default, args[2], dtype=torch.int32)
        hit = self._call(aten.eq.Tensor, columns, index)
        if isinstance(args[3], Ref):
            return self._call(aten.where.self, hit, args[3], args[0])
        return self._call(aten.masked_fill.Scalar, args[0], hit, args[3])

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Ref:
        self.program.steps.append(Step(op_name(op), list(args), kwargs))
        return Ref(len(self.program.steps) - 1)

    def _moved(self, block: Ref, dim: int, to: int) -> Ref:
        return block if dim == to else self._call(aten.transpose.int, block, dim, to)

    def _settled(self, block: Ref, result: Any) -> Ref:
        """Move the rows from where the op left them to the value's last row dimension."""
        if not isinstance(result, Operand):
            return block
        return self._moved(block, result.holder, max(d for d in result.dims if d is not None))

    def _shape(self, sizes: Sequence[Any], use: Operand) -> list[Any]:
        return [
            Rows(use.inner) if dim == use.holder else 1 if dim in use.dims else self._size(size)
            for dim, size in enumerate(sizes)
        ]

    def _size(self, size: Any) -> Any:
        key, keys = size_key(size), [size_key(known) for known in self.sizes]
        if isinstance(key, int):
            return key
        if key not in keys:
            self.sizes.append(size)
        return Size([*keys, key].index(key))

    def _input(self, kind: str, *nodes: Node) -> Ref:
        if (kind, nodes) not in self._inputs:
            self.tensors += [node for node in nodes if node not in self.tensors]
            self._inputs[kind, nodes] = self._call(kind, *map(self.tensors.index, nodes))
        return self._inputs[kind, nodes]

    def _whole(self, source: Node) -> Any:
        source = self._stand_ins.get(source, source)
        if isinstance(value(source), (int, torch.SymInt)):
            return self._size(value(source))
        if not is_tensor(source):
            raise Declined(f"{source.name} is neither a tensor nor a size", source)
        if packet(source) is aten.scalar_tensor and not source.all_input_nodes:
            return self._call(source.target, *source.args, **source.kwargs)
        return self._input("whole", source)

    def _scalar(self, number: Node, user: Node) -> Ref:
        dtype = torch.float64 if isinstance(value(number), (float, torch.SymFloat)) else torch.int64
        options = {"dtype": dtype, "device": value(user).device}
        return self._input(
            "whole", self._editor.call(aten.scalar_tensor.default, number, **options)
        )

    def _block(self, source: Node, user: Node, use: Operand) -> Ref:
        if source in self._values and self._region.is_internal(source, user):
            return self._moved(
                self._values[source], self._region.layouts[source].dims[-1], use.holder
            )
        source = self._stand_ins.get(source, source)
        if (source, use) not in self._inputs:
            self._inputs[source, use] = self._load(source, use)
        return self._inputs[source, use]

    def _load(self, source: Node, use: Operand) -> Ref:
        editor, sizes = self._editor, shape(source)
        if packet(source) is aten.full and not isinstance(source.args[1], Node):
            return self._call(
                source.target, self._shape(sizes, use), source.args[1], **source.kwargs
            )
        dims = [dim for dim in use.dims if dim is not None]
        order, rest = _travelling(dims, use.inner, sizes)
        grid = [1 if dim is None else size for dim, size in zip(use.dims, use.grid)]
        table = editor.permute(source, order)
        if len(dims) > 1 or use.inner != 1:
            table = editor.reshape(table, [math.prod(grid), *rest])
        if use.order is None and None not in use.dims:
            block = self._input("block", table)
        else:
            picks = editor.reshape(editor.arange(math.prod(grid), value(source).device), grid)
            picks = editor.call(aten.expand.default, picks, list(use.grid))
            block = self._input("block", table, to_base(editor, use.order, picks))
        last = Operand(tuple(dims), use.grid, use.order, use.inner, dims[-1])
        if len(dims) > 1 or use.inner != 1:
            target = self._shape(sizes, last)
            block = self._call(aten.reshape.default, block, [target[dim] for dim in order])
        if order != sorted(order):
            block = self._call(aten.permute.default, block, inverse(order))
        return self._moved(block, last.holder, use.holder)

    def _held_rows(self, order: Order | None) -> Ref:
        """True for the block's rows that ``order`` holds."""
        editor = self._editor
        if ("mask", order) not in self._inputs:
            rows = [self._region.rows] if order is None else list(order.result)
            options = {"dtype": torch.bool, "device": value(self._region.seed).device}
            held = to_base(editor, order, editor.call(aten.full.default, rows, True, **options))
            self._inputs["mask", order] = self._input("block", held)
        return self._inputs["mask", order]

    def _mask(self, order: Order | None, use: Operand, rank: int) -> Ref:
        """``_held_rows``, lined up with ``use``."""
        mask = self._call(aten.unsqueeze.default, self._held_rows(order), 1)
        mask = self._call(aten.expand.default, mask, [Rows(), use.inner])
        return self._call(aten.reshape.default, mask, _along(use.holder, rank, Rows(use.inner)))

    def _masked(self, block: Ref, source: Node, use: Operand, join: str) -> Ref:
        """Give the rows that a value does not hold the join's neutral element."""
        if not is_partial(use.order):
            return block
        dtype, neutral = value(source).dtype, 0.0 if join == "sum" else math.inf
        if not dtype.is_floating_point:
            if join != "sum":
                raise Declined("an integer extreme over a slice of the rows", source)
            neutral = 0
        absent = self._call(
            aten.logical_not.default, self._mask(use.order, use, len(shape(source)))
        )
        fill = -neutral if join == "amax" else neutral
        return self._call(aten.masked_fill.Scalar, block, absent, fill)


def _along(dim: int, rank: int, size: Any) -> list[Any]:
    return [size if other == dim else 1 for other in range(rank)]


def _travelling(
    dims: Sequence[int], inner: int, sizes: Sequence[Any]
) -> tuple[list[int], list[Any]]:
    """The permutation that brings the row dimensions first, and the shape of one row."""
    others = [dim for dim in range(len(sizes)) if dim not in dims]
    return [*dims, *others], [inner] * (inner != 1) + [sizes[dim] for dim in others]

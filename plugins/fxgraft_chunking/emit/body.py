"""Translates a loop's members into a program on one block of rows.

Inside the loop a value keeps its rank: its last row dimension holds the block's rows, and its other
row dimensions have size 1. So ops keep their ``dim`` arguments, and only shapes are rewritten.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph import is_pointwise, is_tensor, packet, shape, value
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit import shortcuts
from fxgraft_chunking.emit.builder import Builder, along
from fxgraft_chunking.emit.packing import packing
from fxgraft_chunking.internals import tree_map_only
from fxgraft_chunking.plan.placement import Operand
from fxgraft_chunking.plan.region import Region
from fxgraft_chunking.plan.rows import Layout, is_partial
from fxgraft_chunking.rules.families import aten
from fxgraft_chunking.runtime.program import LEFT_TRANSPOSED, Ref, Result, Rows


class Body:
    def __init__(self, region: Region, members: Sequence[Node], builder: Builder) -> None:
        self.builder, self._call, self._region = builder, builder.call, region
        self.origins: dict[int, Node] = {}
        """For each step, the member that it helps to compute."""
        self._values: dict[Node, Ref] = {}
        self._entries: dict[Node, tuple[int, Ref]] = {}
        """For a one-hot member: its dimension, and the one entry of each row."""
        steps = builder.program.steps
        for node in members:
            first = len(steps)
            self._values[node] = self._translate(node)
            self.origins |= dict.fromkeys(range(first, len(steps)), node)
        if not any(step.op == "block" for step in steps):
            builder.held_rows(None)  # a loop learns its device and its rows from a block

    def export(self, node: Node, dtype: torch.dtype, **how: Any) -> None:
        """Make a member the loop's next result. One that has rows leaves in packed form."""
        block, layout = self._values[node], self._region.layouts.get(node)
        if layout is None:
            join, sizes = self._region.members[node].result, list(shape(node))
        else:
            order, sizes = packing(layout.dims, layout.inner, shape(node))
            if order == [1, 0] and layout == Layout((1,), layout.order):
                block = self.builder.transposed(block)
            elif layout != Layout((0,), layout.order):
                block = self._call(aten.permute.default, block, order)
                block = self._call(
                    aten.reshape.default, block, [Rows(), *map(self.builder.size, sizes)]
                )
            join = "rows"
        stored = [self.builder.size(size) for size in sizes]
        block = self.builder.unclaimed(block)
        self.builder.program.results.append(Result(block.step, join, stored, dtype, **how))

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
            return self._call(aten.reshape.default, block, self.builder.shape(shape(node), result))
        if placement.kind == "slice":
            [(source, block)] = blocks.items()
            return self.builder.moved(block, placement.inputs[source].holder, result.holder)
        if placement.kind == "merge":
            (_, base), (part, block) = blocks.items()
            piece = placement.inputs[part]
            block = self.builder.moved(block, piece.holder, result.holder)
            block = self._call(aten._to_copy.default, block, dtype=value(node).dtype)
            mask = self.builder.mask(piece.order, result, len(shape(node)))
            return self._call(aten.where.self, mask, block, base)
        if isinstance(result, str):
            blocks = {s: self._masked(b, s, placement.inputs[s], result) for s, b in blocks.items()}
        return self._shortcut(node, blocks) or self._settled(
            self._apply(node, blocks, result), result
        )

    def _shortcut(self, node: Node, blocks: Mapping[Node, Ref]) -> Ref | None:
        """Spare a softmax's backward its sum over a one-hot row, and its second exponential."""
        placement = self._region.members[node]
        for source in blocks.keys() & self._entries.keys():
            if self._region.is_internal(source, node):
                dim, entry = self._entries[source]
                if shortcuts.is_sum_along(node, dim):
                    return entry
                if shortcuts.keeps_one_hot(node, source, dim):
                    entry = self._apply(node, {**blocks, source: entry}, placement.result)
                    self._entries[node] = dim, entry
        # A GPU computes an exponential faster than it loads one.
        parts = value(self._region.seed).device.type == "cpu" and shortcuts.softmax_parts(
            node, self._region.is_internal
        )
        if parts and all(part in self._values for part in parts):
            exp, total = (self._values[part] for part in parts)
            return self._call(aten.mul.Tensor, exp, self._call(aten.reciprocal.default, total))
        return None

    def _apply(self, node: Node, blocks: Mapping[Node, Ref], result: Any) -> Ref:
        op: Any = node.target
        scalars = [arg for arg in node.args if isinstance(arg, Node) and not is_tensor(arg)]
        if scalars and is_pointwise(node):
            op, blocks = packet(node), {**blocks, **{s: self.builder.scalar(s) for s in scalars}}
        args: Any
        args, kwargs = node.args, dict(node.kwargs)
        names = [spec.name for spec in node.target._schema.arguments]  # type: ignore[union-attr]
        if "size" in names[: len(args)] and isinstance(result, Operand):
            position = names.index("size")
            args = (
                *args[:position],
                self.builder.shape(shape(node), result),
                *args[position + 1 :],
            )
        if packet(node) is aten.sum and result == "sum" and value(node).dtype.itemsize == 2:
            kwargs["dtype"] = torch.float32 if value(node).dtype.is_floating_point else None
        args, kwargs = tree_map_only(
            Node, lambda n: blocks.get(n) or self.builder.whole(n), (args, kwargs)
        )

        if op is aten.mm.default:
            return self._matmul(args[0], args[1], result)
        if (dim := shortcuts.one_hot_dim(node)) is not None:
            return self._one_hot(node, dim, args)
        return self._call(op, *args, **kwargs)

    def _matmul(self, left: Ref, right: Ref, result: Any) -> Ref:
        """Transpose so that operands and product have their rows first, as buffers do."""
        if result == "sum":
            return self._call(LEFT_TRANSPOSED, self.builder.transposed(left), right)
        if result.holder == 0:
            return self._call(aten.mm.default, left, right)
        product = self._call(
            aten.mm.default, self.builder.transposed(right), self.builder.transposed(left)
        )
        return self.builder.transposed(product)

    def _one_hot(self, node: Node, dim: int, args: Sequence[Any]) -> Ref:
        """Write a scatter of one entry per row into zeros as a comparison, which fuses."""
        width, device = self.builder.size(shape(node)[dim]), value(node).device
        columns = self._call(aten.arange.default, width, dtype=torch.int32, device=device)
        columns = self._call(aten.reshape.default, columns, along(dim, len(shape(node)), -1))
        index = self._call(aten._to_copy.default, args[2], dtype=torch.int32)
        hit = self._call(aten.eq.Tensor, columns, index)
        if isinstance(args[3], Ref):
            self._entries[node] = dim, args[3]
            return self._call(aten.where.self, hit, args[3], args[0])
        entry = self._call(aten.full_like.default, args[2], args[3], dtype=value(node).dtype)
        self._entries[node] = dim, entry
        return self._call(aten.masked_fill.Scalar, args[0], hit, args[3])

    def _settled(self, block: Ref, result: Any) -> Ref:
        """Move the rows from where the op left them to the value's last row dimension."""
        if not isinstance(result, Operand):
            return block
        return self.builder.moved(
            block, result.holder, max(d for d in result.dims if d is not None)
        )

    def _block(self, source: Node, user: Node, use: Operand) -> Ref:
        if source in self._values and self._region.is_internal(source, user):
            return self.builder.moved(
                self._values[source], self._region.layouts[source].dims[-1], use.holder
            )
        return self.builder.block(source, use)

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
            aten.logical_not.default, self.builder.mask(use.order, use, len(shape(source)))
        )
        fill = neutral if join in ("sum", "amin") else -neutral
        return self._call(aten.masked_fill.Scalar, block, absent, fill)

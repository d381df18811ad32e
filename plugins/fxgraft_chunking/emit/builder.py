"""Appends steps to a loop's program, and collects the inputs that they need from the graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph import guess_size, is_tensor, packet, shape, size_key, value
from fxgraft.inductor.kernels import RowKernel
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit.packing import inverse, packing, to_base
from fxgraft_chunking.internals import FakeTensorMode
from fxgraft_chunking.plan.placement import Operand
from fxgraft_chunking.plan.region import Region
from fxgraft_chunking.plan.rows import Order
from fxgraft_chunking.rules.families import aten
from fxgraft_chunking.runtime.program import Instruction, Program, Ref, Rows, Size, op_name
from fxgraft_chunking.runtime.stages import Stages


class Builder:
    def __init__(self, region: Region, stand_ins: Mapping[Node, Node]) -> None:
        """``stand_ins`` replaces inputs of the loop by other nodes of the same shape."""
        self.program = Program(settings=RowKernel.user_settings())
        self.tensors: list[Node] = []
        self.sizes: list[Any] = []
        self._editor, self._stand_ins = region.editor, stand_ins
        self._rows, self._device = region.rows, value(region.seed).device
        self._inputs: dict[Any, Ref] = {}
        self._known: dict[str, Ref] = {}

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Ref:
        """A step that is there already is reused.

        Each turn of a Python loop over the rows runs on the whole chunk, so its steps repeat.
        """
        step = Instruction(op_name(op), list(args), kwargs)
        if (key := repr(step)) not in self._known:
            self._known[key] = self._append(step)
        return self._known[key]

    def unclaimed(self, block: Ref) -> Ref:
        """A step with the value of ``block`` that is no result yet, since each needs its own."""
        is_claimed = any(result.step == block.step for result in self.program.results)
        return self._append(self.program.steps[block.step]) if is_claimed else block

    def _append(self, step: Instruction) -> Ref:
        self.program.steps.append(step)
        return Ref(len(self.program.steps) - 1)

    def example_inputs(self, rows: int) -> dict[int, torch.Tensor]:
        """A tensor for each input step, for a chunk of ``rows``. Call it in a fake mode."""
        examples = {}
        for index, step in enumerate(self.program.steps):
            if step.is_input:
                given = value(self.tensors[step.args[0]])
                sizes = [guess_size(size) for size in given.shape]
                sizes = [rows, *sizes[1:]] if step.op == "block" else sizes
                examples[index] = torch.empty(sizes, dtype=given.dtype, device=given.device)
        return examples

    def stages(self, rows: int = 2) -> Stages:
        """How the loop would run the program as it stands."""
        with FakeTensorMode():
            inputs = self.example_inputs(rows)
        return Stages(self.program, inputs, [guess_size(size) for size in self.sizes])

    def transposed(self, matrix: Ref) -> Ref:
        step = self.program.steps[matrix.step]
        if step.op == "aten.permute.default" and list(step.args[1]) == [1, 0]:
            return step.args[0]
        return self.call(aten.permute.default, matrix, [1, 0])

    def moved(self, block: Ref, dim: int, to: int) -> Ref:
        return block if dim == to else self.call(aten.transpose.int, block, dim, to)

    def shape(self, sizes: Sequence[Any], use: Operand) -> list[Any]:
        """The shape, inside the loop, of a value whose whole shape is ``sizes``."""
        return [
            Rows(use.inner) if dim == use.holder else 1 if dim in use.dims else self.size(size)
            for dim, size in enumerate(sizes)
        ]

    def size(self, size: Any) -> Any:
        key, keys = size_key(size), [size_key(known) for known in self.sizes]
        if isinstance(key, int):
            return key
        if key not in keys:
            self.sizes.append(size)
        return Size([*keys, key].index(key))

    def whole(self, source: Node) -> Any:
        """A value from outside the loop that every chunk reads in full."""
        source = self._stand_ins.get(source, source)
        if isinstance(value(source), (int, torch.SymInt)):
            return self.size(value(source))
        if not is_tensor(source):
            raise Declined(f"{source.name} is neither a tensor nor a size", source)
        if packet(source) is aten.scalar_tensor and not source.all_input_nodes:
            return self.call(source.target, *source.args, **source.kwargs)
        return self._input("whole", source)

    def position(self, source: Node) -> int:
        """Where the loop op finds ``source`` among its tensors."""
        if source not in self.tensors:
            self.tensors.append(source)
        return self.tensors.index(source)

    def scalar(self, number: Node) -> Ref:
        """A symbolic number as a tensor, so that it can change with no new kernel."""
        dtype = torch.float64 if isinstance(value(number), (float, torch.SymFloat)) else torch.int64
        options = {"dtype": dtype, "device": self._device}
        return self._input(
            "whole", self._editor.call(aten.scalar_tensor.default, number, **options)
        )

    def block(self, source: Node, use: Operand) -> Ref:
        """The chunk's rows of a value from outside the loop, lined up as ``use`` says."""
        source = self._stand_ins.get(source, source)
        if (source, use) not in self._inputs:
            self._inputs[source, use] = self._load(source, use)
        return self._inputs[source, use]

    def _load(self, source: Node, use: Operand) -> Ref:
        editor, sizes = self._editor, shape(source)
        if packet(source) is aten.full and not isinstance(source.args[1], Node):
            return self.call(source.target, self.shape(sizes, use), source.args[1], **source.kwargs)
        dims = [dim for dim in use.dims if dim is not None]
        order, rest = packing(dims, use.inner, sizes)
        grid = [1 if dim is None else size for dim, size in zip(use.dims, use.grid)]
        table = editor.permute(source, order)
        if len(dims) > 1 or use.inner != 1:
            table = editor.reshape(table, [math.prod(grid), *rest])
        if use.order is None and None not in use.dims:
            block = self._input("block", table)
        else:
            # The rows are reordered, sliced or broadcast. Each base row looks up its own.
            picks = editor.reshape(editor.arange(math.prod(grid), value(source).device), grid)
            picks = editor.call(aten.expand.default, picks, list(use.grid))
            block = self._input("block", table, to_base(editor, use.order, picks))
        last = Operand(tuple(dims), use.grid, use.order, use.inner, dims[-1])
        if len(dims) > 1 or use.inner != 1:
            target = self.shape(sizes, last)
            block = self.call(aten.reshape.default, block, [target[dim] for dim in order])
        if order != sorted(order):
            block = self.call(aten.permute.default, block, inverse(order))
        return self.moved(block, last.holder, use.holder)

    def mask(self, order: Order | None, use: Operand, rank: int) -> Ref:
        """``held_rows``, lined up with ``use``."""
        mask = self.call(aten.unsqueeze.default, self.held_rows(order), 1)
        mask = self.call(aten.expand.default, mask, [Rows(), use.inner])
        return self.call(aten.reshape.default, mask, along(use.holder, rank, Rows(use.inner)))

    def held_rows(self, order: Order | None) -> Ref:
        """True for the block's rows that ``order`` holds."""
        editor = self._editor
        if ("mask", order) not in self._inputs:
            rows = [self._rows] if order is None else list(order.result)
            options = {"dtype": torch.bool, "device": self._device}
            held = to_base(editor, order, editor.call(aten.full.default, rows, True, **options))
            self._inputs["mask", order] = self._input("block", held)
        return self._inputs["mask", order]

    def _input(self, kind: str, *nodes: Node) -> Ref:
        if (kind, nodes) not in self._inputs:
            self._inputs[kind, nodes] = self.call(kind, *map(self.position, nodes))
        return self._inputs[kind, nodes]


def along(dim: int, rank: int, size: Any) -> list[Any]:
    """A shape that is ``size`` in ``dim``, and 1 elsewhere."""
    return [size if other == dim else 1 for other in range(rank)]

"""Replaces a plan's region by calls of the loop op, inside the plan's excerpt."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

import fxgraft
from fxgraft.graph import (
    guess_size,
    is_backward,
    is_tangent,
    nbytes,
    numel,
    packet,
    shape,
    value,
    views_of,
)
from fxgraft.inductor.ops import auto_functionalized
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit.body import Body
from fxgraft_chunking.emit.builder import Builder
from fxgraft_chunking.emit.live_rows import LiveRows
from fxgraft_chunking.emit.packing import unpack
from fxgraft_chunking.emit.scratch import Scratch, scratch_of
from fxgraft_chunking.emit.trial import try_on_fakes
from fxgraft_chunking.plan.deferral import Deferral
from fxgraft_chunking.plan.planner import Plan
from fxgraft_chunking.plan.schedule import Loop, members_of
from fxgraft_chunking.rules.families import CASTS, aten, prims
from fxgraft_chunking.runtime import ops
from fxgraft_chunking.runtime.rounding import RESIDUAL_BITS, RESIDUAL_UNIT, RESIDUAL_ZERO


@dataclass
class Written:
    """A plan's calls, in its excerpt."""

    loops: dict[Node, Scratch]
    """The calls that always run a loop."""
    redos: list[Node]
    skips_rows: bool

    @property
    def calls(self) -> list[Node]:
        return [*self.loops, *self.redos]

    def set_chunk_rows(self, chunk_rows: Any) -> None:
        for call in self.loops:
            call.update_arg(len(call.args) - 1, chunk_rows)
        for call in self.redos:
            call.update_kwarg("chunk_rows", chunk_rows)


def write_loops(plan: Plan, ctx: fxgraft.Context, may_skip: bool = True) -> Written:
    """Edit the plan's excerpt. Raises Declined."""
    writer = _LoopWriter(plan)
    skips_rows = may_skip and ctx.options.skip_rows
    if skips_rows or plan.deferral:
        writer.find_live_rows(plan, ctx, skips_rows)
    if plan.deferral is None:
        writer.recompute(plan.loops)
    else:
        writer.defer(plan.loops[1], plan.deferral)
    for old, new in writer.replacements.items():
        old.replace_all_uses_with(new)
    return writer.written


class _LoopWriter:
    """Adds nodes at the end of the excerpt. Splicing gives them their place in the graph."""

    def __init__(self, plan: Plan) -> None:
        self._editor, self._region = plan.region.editor, plan.region
        self._chunk_rows, self._end = plan.chunk_rows, plan.excerpt.output
        self._is_partitioned = any(map(is_tangent, plan.excerpt.graph.nodes))
        self._live_rows: list[Node] = []
        self._has_zero_factor: Node | None = None
        self._unread: Collection[Node] = ()
        self.replacements: dict[Node, Node] = {}
        """For each member that is a result of a loop, its value outside."""
        self.written = Written({}, [], skips_rows=False)

    def find_live_rows(self, plan: Plan, ctx: fxgraft.Context, skips_rows: bool) -> None:
        with self._editor.before(self._end, like=self._region.seed):
            live = LiveRows(self._region, ctx)
            results = (node for loop in plan.running_loops for node in loop.results)
            if mask := skips_rows and live.mask(results):
                self._live_rows = self._items(self._editor.call(ops.live_rows, mask))
                self._unread, self.written.skips_rows = live.unread, True
            if (mask or plan.deferral) and is_backward(plan.loops[-1].results[0]):
                zeros = plan.deferral.zeros if plan.deferral else ()
                self._has_zero_factor = live.has_zero_factor(plan.loops[-1].results, zeros)

    def recompute(self, loops: list[Loop]) -> None:
        for loop in loops:
            with self._editor.before(self._end, like=loop.results[0]):
                code = self._body(loop, {})
                outputs = self._run(code)
                if loop is loops[-1] and self._has_zero_factor:
                    upstream = [n for n in code.builder.tensors if is_backward(n) or is_tangent(n)]
                    outputs = self._spoiled(outputs, upstream)
                self._finish(loop.results, outputs)

    def _spoiled(self, gradients: list[Node], upstream: list[Node]) -> list[Node]:
        """NaN, if a row that is zero by a factor of 0 has met an upstream inf or NaN.

        Eager multiplies the two. A loop has skipped that row, or has run before the upstream came.
        """
        editor, call = self._editor, self._editor.call
        by_row = (node for node in upstream if numel(node) <= guess_size(self._region.rows))
        floats = [node for node in by_row if value(node).is_floating_point()]
        if self._has_zero_factor is None or not floats:
            return gradients
        zeros = (call(aten.sum.default, call(aten.mul.Tensor, node, 0.0)) for node in floats)
        total = functools.reduce(functools.partial(call, aten.add.Tensor), zeros)
        spoil = call(aten.where.self, self._has_zero_factor, total, editor.full([], 0, like=total))
        return [
            call(aten.add.Tensor, node, spoil) if value(node).is_floating_point() else node
            for node in gradients
        ]

    def defer(self, backward: Loop, deferral: Deferral) -> None:
        editor, merged = self._editor, deferral.merged
        count = len(merged.results) - len(backward.results)
        with editor.before(self._end, like=self._region.seed):
            code = self._body(merged, self._at_one(deferral), deferral.scaled)
            specs, with_residual = code.builder.program.results, []
            for node, spec in zip(backward.results, specs[count:]):
                spec.for_backward = self._is_partitioned
                if node in deferral.scaled and spec.dtype.itemsize == 2:
                    halved = [*spec.shape[:-1], spec.shape[-1] // 2]
                    specs.append(replace(spec, shape=halved, dtype=torch.uint8, is_residual=True))
                    with_residual.append(node)
            outputs = self._run(code)
            residuals = dict(zip(with_residual, outputs[len(merged.results) :]))
            self._finish(merged.results[:count], outputs[:count])

        with editor.before(self._end, like=backward.results[0]):
            factor = self._finite_or_nan(editor.reshape(deferral.factor, []))
            gradients = [
                self._scaled(output, residuals.get(node), factor)
                if node in deferral.scaled
                else output
                for node, output in zip(backward.results, outputs[count:])
            ]
            gradients = self._spoiled(gradients, [factor])
            if deferral.zeros:
                fallback = self._body(Loop(backward.results), {}, deferral.scaled)
                gradients = self._redo(fallback, gradients, deferral.zeros)
            self._finish(backward.results, gradients)

    def _finite_or_nan(self, factor: Node) -> Node:
        """Eager applies an infinite factor before it sums terms of both signs, which gives NaN."""
        call = self._editor.call
        return call(aten.add.Tensor, factor, call(aten.sub.Tensor, factor, factor))

    def _scaled(self, gradient: Node, residual: Node | None, factor: Node) -> Node:
        """``gradient * factor``, in which a zero stays zero even if the factor is NaN.

        Eager never multiplies an ignored or sliced-off row: it selects a zero for it.

        Inductor computes this in place only if it takes no view of the gradient, and 30 ops or
        fewer in all.
        """
        editor, call = self._editor, self._editor.call
        product = exact = gradient if residual is None else editor.cast(gradient, torch.float32)
        if residual is not None:
            correction = editor.reshape(self._correction(residual), shape(gradient))
            product = call(aten.mul.Tensor, product, correction)
        product = call(aten.mul.Tensor, product, factor)
        product = call(aten.where.self, call(aten.eq.Scalar, exact, 0), exact, product)
        return editor.cast(product, value(gradient).dtype)

    def _correction(self, residual: Node) -> Node:
        """Exact over rounded, as ``[rows, 2, half the columns]``. See ``runtime.rounding``."""
        editor, call = self._editor, self._editor.call
        rows, half = shape(residual)
        options = {"dtype": torch.int32, "device": value(residual).device, "requires_grad": False}
        shifts = call(prims.iota.default, 2, start=0, step=RESIDUAL_BITS, **options)
        both = editor.cast(editor.reshape(residual, [rows, 1, half]), torch.int32)
        bits = call(aten.bitwise_right_shift.Tensor, both, editor.reshape(shifts, [1, 2, 1]))
        bits = editor.cast(call(aten.bitwise_and.Scalar, bits, 2**RESIDUAL_BITS - 1), torch.float32)
        steps = call(aten.mul.Tensor, bits, RESIDUAL_UNIT)
        return call(aten.add.Tensor, steps, 1 - RESIDUAL_ZERO * RESIDUAL_UNIT)

    def _at_one(self, deferral: Deferral) -> dict[Node, Node]:
        """Copies of the scaled nodes outside the loop, at a factor of 1."""
        editor = self._editor
        copies = {node: editor.full(shape(node), 0, like=node) for node in deferral.zeros}
        copies[deferral.factor] = editor.full(shape(deferral.factor), 1, like=deferral.factor)
        for node in deferral.scaled:
            if node not in self._region.members:
                args, kwargs = torch.fx.map_arg(
                    (node.args, node.kwargs), lambda n: copies.get(n, n)
                )
                copies[node] = editor.call(node.target, *args, **kwargs)
        return copies

    def _body(
        self, loop: Loop, stand_ins: Mapping[Node, Node], scaled: Collection[Node] = ()
    ) -> Body:
        region = self._region
        builder = Builder(region, {**self.replacements, **stand_ins})
        code = Body(region, members_of(region, loop), builder)
        builder.program.live_rows = [*map(builder.position, self._live_rows)]
        for node in loop.results:
            dtype, fill = value(node).dtype, int(node in self._unread)
            # A value that is summed or scaled later stays in fp32, to be rounded just once.
            is_unfinished = region.members[node].result == "sum" or node in scaled
            if is_unfinished and dtype.is_floating_point and dtype.itemsize < 4:
                code.export(node, torch.float32, exact=not _is_upcast(node))
            else:
                code.export(node, dtype, fill=fill)
        try_on_fakes(code)
        exact = [(n, spec) for n, spec in zip(loop.results, builder.program.results) if spec.exact]
        tails = builder.stages().tails if exact else []
        for node, spec in exact:
            # The loop itself can round a matmul's result, if its columns come in two halves.
            if spec.step in tails and isinstance(spec.shape[-1], int) and spec.shape[-1] % 2 == 0:
                spec.dtype = value(node).dtype
        return code

    def _arguments(self, code: Body) -> dict[str, Any]:
        try:
            text = code.builder.program.dumps()
        except TypeError as error:
            raise Declined(str(error), self._region.seed) from None
        rows = {"rows": self._region.rows, "chunk_rows": self._chunk_rows}
        return {
            "program": text,
            "tensors": code.builder.tensors,
            "sizes": code.builder.sizes,
            **rows,
        }

    def _run(self, code: Body) -> list[Node]:
        call = self._editor.call(ops.loop, *self._arguments(code).values())
        call.meta["tiled_bytes"] = 0 if self.written.loops else nbytes(self._region.seed)
        self.written.loops[call] = scratch_of(code.builder)
        return self._items(call)

    def _redo(self, code: Body, results: list[Node], zeros: list[Node]) -> list[Node]:
        """Run the backward's loop after all, if a tangent in ``zeros`` turns out not to be zero.

        The op overwrites ``results``. It is wrapped to keep the graph functional, and Inductor
        makes it in-place again.
        """
        arguments = {"results": results, "assumed_zero": zeros, **self._arguments(code)}
        call = self._editor.call(auto_functionalized, ops.redo, **arguments)
        self.written.redos.append(call)
        return self._items(self._editor.call(operator.getitem, call, 1))

    def _items(self, node: Node) -> list[Node]:
        return [self._editor.call(operator.getitem, node, i) for i in range(len(value(node)))]

    def _finish(self, members: list[Node], outputs: list[Node]) -> None:
        for node, output in zip(members, outputs):
            if not (value(output).dtype == torch.float32 and _is_upcast(node)):
                output = self._editor.cast(output, value(node).dtype)
            if layout := self._region.layouts.get(node):
                output = unpack(self._editor, output, layout, shape(node))
            self.replacements[node] = self._editor.laid_out_like(output, node)


def _is_upcast(node: Node) -> bool:
    """Whether a 16-bit value is only ever turned into fp32, as autocast's gradients are."""
    views = views_of(node)
    users = [user for view in views for user in view.users if user not in views]
    return (
        value(node).dtype.itemsize == 2
        and all(packet(user) in CASTS and value(user).dtype == torch.float32 for user in users)
        and not any(view.target is aten.view.dtype for view in views)
    )

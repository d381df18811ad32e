"""Replaces a plan's region by calls of the loop op, inside the plan's excerpt."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph import packet, shape, value, views_of
from fxgraft.inductor.ops import auto_functionalized
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit.body import Body
from fxgraft_chunking.emit.builder import Builder
from fxgraft_chunking.emit.packing import unpack
from fxgraft_chunking.emit.trial import try_on_fakes
from fxgraft_chunking.plan.deferral import Deferral
from fxgraft_chunking.plan.planner import Plan
from fxgraft_chunking.plan.schedule import Loop, members_of
from fxgraft_chunking.rules.families import CASTS, aten
from fxgraft_chunking.runtime import ops


def write_loops(plan: Plan) -> list[Node]:
    """Edit the plan's excerpt, and return the calls that run its loops. Raises Declined."""
    writer = _LoopWriter(plan)
    if plan.deferral is None:
        writer.recompute(plan.loops)
    else:
        writer.defer(plan.loops[1], plan.deferral)
    for old, new in writer.replacements.items():
        old.replace_all_uses_with(new)
    return writer.calls


class _LoopWriter:
    """Adds nodes at the end of the excerpt. Splicing gives them their place in the graph."""

    def __init__(self, plan: Plan) -> None:
        self._editor, self._region, self._size = plan.region.editor, plan.region, plan.size
        self._end = plan.excerpt.output
        self.replacements: dict[Node, Node] = {}
        """For each member that is a result of a loop, its value outside."""
        self.calls: list[Node] = []

    def recompute(self, loops: list[Loop]) -> None:
        for loop in loops:
            with self._editor.before(self._end, like=loop.results[0]):
                code = self._body(loop, {}, ())
                self._finish(loop.results, self._run(code))

    def defer(self, backward: Loop, deferral: Deferral) -> None:
        editor, merged = self._editor, deferral.merged
        count = len(merged.results) - len(backward.results)
        with editor.before(self._end, like=self._region.seed):
            code = self._body(merged, self._at_one(deferral), deferral.scaled)
            outputs = self._run(code)
            self._finish(merged.results[:count], outputs[:count])

        with editor.before(self._end, like=backward.results[0]):
            factor = self._finite_or_nan(editor.reshape(deferral.factor, []))
            gradients = [
                self._scaled(output, factor) if node in deferral.scaled else output
                for node, output in zip(backward.results, outputs[count:])
            ]
            if deferral.zeros:
                fallback = self._body(Loop(backward.results), {}, deferral.scaled)
                gradients = self._redo(fallback, gradients, deferral.zeros)
            self._finish(backward.results, gradients)

    def _finite_or_nan(self, factor: Node) -> Node:
        """Eager applies an infinite factor before it sums terms of both signs, which gives NaN."""
        call = self._editor.call
        is_finite = call(aten.lt.Scalar, call(aten.abs.default, factor), math.inf)
        return call(aten.where.self, is_finite, factor, self._editor.full([], math.nan, factor))

    def _scaled(self, gradient: Node, factor: Node) -> Node:
        """``gradient * factor``, in which a zero stays zero even if the factor is NaN.

        Eager never multiplies an ignored or sliced-off row: it selects a zero for it.
        """
        call = self._editor.call
        product = call(aten.mul.Tensor, gradient, factor)
        return call(aten.where.self, call(aten.eq.Scalar, gradient, 0), gradient, product)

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

    def _body(self, loop: Loop, stand_ins: Mapping[Node, Node], scaled: Collection[Node]) -> Body:
        region = self._region
        builder = Builder(region, {**self.replacements, **stand_ins})
        code = Body(region, members_of(region, loop), builder)
        for node in loop.results:
            dtype = value(node).dtype
            # A value that is summed or scaled later stays in fp32, to be rounded just once.
            is_unfinished = region.members[node].result == "sum" or node in scaled
            if is_unfinished and dtype.is_floating_point and dtype.itemsize < 4:
                code.export(node, torch.float32, exact=not _is_upcast(node))
            else:
                code.export(node, dtype, exact=False)
        try_on_fakes(code)
        return code

    def _arguments(self, code: Body) -> dict[str, Any]:
        try:
            text = code.builder.program.dumps()
        except TypeError as error:
            raise Declined(str(error), self._region.seed) from None
        rows = {"rows": self._region.rows, "chunk_rows": self._size.chunk_rows}
        return {
            "program": text,
            "tensors": code.builder.tensors,
            "sizes": code.builder.sizes,
            **rows,
        }

    def _run(self, code: Body) -> list[Node]:
        self.calls.append(self._editor.call(ops.loop, *self._arguments(code).values()))
        self.calls[-1].meta["scratch_bytes"] = self._size.chunk_bytes  # for fxgraft explain
        return self._items(self.calls[-1])

    def _redo(self, code: Body, results: list[Node], zeros: list[Node]) -> list[Node]:
        """Run the backward's loop after all, if a tangent in ``zeros`` turns out not to be zero.

        The op overwrites ``results``. It is wrapped to keep the graph functional, and Inductor
        makes it in-place again.
        """
        arguments = {"results": results, "assumed_zero": zeros, **self._arguments(code)}
        self.calls.append(self._editor.call(auto_functionalized, ops.redo, **arguments))
        return self._items(self._editor.call(operator.getitem, self.calls[-1], 1))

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

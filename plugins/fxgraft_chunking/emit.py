"""Replaces a region by calls of the loop op."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node

from fxgraft.inductor.ops import auto_functionalized
from fxgraft_chunking import ops
from fxgraft_chunking.body import Body
from fxgraft_chunking.deferral import Deferral
from fxgraft_chunking.editor import Editor
from fxgraft_chunking.nodes import (
    CASTS,
    Declined,
    aten,
    closure,
    is_backward,
    is_tangent,
    packet,
    shape,
    updates,
    value,
    views_of,
)
from fxgraft_chunking.region import Region
from fxgraft_chunking.schedule import Loop, body


class Emitter:
    def __init__(self, editor: Editor, region: Region, chunk_rows: Any, chunk_bytes: int) -> None:
        self._editor, self._region, self._chunk_rows = editor, region, chunk_rows
        self._chunk_bytes = chunk_bytes
        self._new: dict[Node, Node] = {}
        """What replaces each member that has left a loop."""
        self._calls: list[Node] = []

    def recomputing(self, loops: list[Loop]) -> None:
        for loop in loops:
            with self._editor.before(self._place(loop), like=loop.results[0]):
                code = self._body(loop, {}, ())
                self._finish(code, loop.results, self._run(code))
        self._commit()

    def deferring(self, loops: list[Loop], deferral: Deferral) -> None:
        editor, (first, second) = self._editor, loops
        early = [node for node in first.results if self._region.outside_users(node)]
        with editor.before(self._place(first), like=self._region.seed):
            code = self._body(Loop(early + second.results), self._at_one(deferral), deferral.scaled)
            outputs = self._run(code)
            self._finish(code, early, outputs[: len(early)])

        with editor.before(self._place(second), like=second.results[0]):
            factor = self._finite_or_nan(editor.reshape(deferral.factor, []))
            late = [
                self._scaled(output, factor) if node in deferral.scaled else output
                for node, output in zip(second.results, outputs[len(early) :])
            ]
            if deferral.zeros:
                fallback = self._body(Loop(second.results), {}, deferral.scaled)
                late = self._redo(fallback, late, deferral.zeros)
            self._finish(code, second.results, late)
        self._commit()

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

    def _place(self, loop: Loop) -> Node:
        """The first outside user of a result: the loop waits until it is needed."""
        users = {user for node in loop.results for user in self._region.outside_users(node)}
        return next((n for n in self._editor.graph.nodes if n in users), loop.results[-1])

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
        code = Body(self._editor, region, body(region, loop), {**self._new, **stand_ins})
        for node in loop.results:
            dtype = value(node).dtype
            # A value that is summed or scaled later stays in fp32, to be rounded just once.
            goes_on = region.members[node].result == "sum" or node in scaled
            if goes_on and dtype.is_floating_point and dtype.itemsize < 4:
                code.export(node, torch.float32, exact=not _is_upcast(node))
            else:
                code.export(node, dtype, exact=False)
        return code

    def _arguments(self, code: Body) -> dict[str, Any]:
        try:
            text = code.program.dumps()
        except TypeError as error:
            raise Declined(str(error), self._region.seed) from None
        code.check()
        rows = {"rows": self._region.rows, "chunk_rows": self._chunk_rows}
        return {"program": text, "tensors": code.tensors, "sizes": code.sizes, **rows}

    def _run(self, code: Body) -> list[Node]:
        self._calls.append(self._editor.call(ops.loop, *self._arguments(code).values()))
        self._calls[-1].meta["scratch_bytes"] = self._chunk_bytes  # for fxgraft explain
        return self._items(self._calls[-1])

    def _redo(self, code: Body, results: list[Node], zeros: list[Node]) -> list[Node]:
        """The graph is functional, so the op is wrapped. Inductor makes it in-place again."""
        arguments = {"results": results, "assumed_zero": zeros, **self._arguments(code)}
        self._calls.append(self._editor.call(auto_functionalized, ops.redo, **arguments))
        return self._items(self._editor.call(operator.getitem, self._calls[-1], 1))

    def _items(self, node: Node) -> list[Node]:
        return [self._editor.call(operator.getitem, node, i) for i in range(len(value(node)))]

    def _finish(self, code: Body, members: list[Node], outputs: list[Node]) -> None:
        for node, output in zip(members, outputs):
            if not (value(output).dtype == torch.float32 and _is_upcast(node)):
                output = self._editor.cast(output, value(node).dtype)
            self._new[node] = code.restore(node, output)

    def _commit(self) -> None:
        graph = self._editor.graph
        for old, new in self._new.items():
            old.replace_all_uses_with(new)
        self._editor.sort()
        graph.eliminate_dead_code()
        late = closure(filter(is_tangent, graph.nodes), lambda node: node.users)
        for call in (call for call in self._calls if call.users):
            if call in late:
                self._shield_from_mutation(call)
            elif not is_backward(call):
                _mark_forward(call)

    def _shield_from_mutation(self, call: Node) -> None:
        """The backward rebuilds the logits, so it must not see an input that was updated since."""
        updated = (update.all_input_nodes[0] for update in updates(self._editor.graph))
        mutated = {view for node in updated for view in views_of(node)}
        for source in call.all_input_nodes:
            if source in mutated:
                first = self._calls[0]
                with self._editor.before(first if first is not call else call, like=first):
                    kept = self._editor.call(ops.keep, source)
                kept.meta["partitioner_tag"] = "must_be_in_forward"
                call.replace_input_with(source, kept)
                self._editor.sort()


def _mark_forward(call: Node) -> None:
    for node in closure([call], lambda n: filter(is_backward, n.all_input_nodes)):
        node.meta.pop("autograd_backward", None)
        if node.meta.get("partitioner_tag") == "is_backward":
            node.meta["partitioner_tag"] = "is_forward"


def _is_upcast(node: Node) -> bool:
    """Whether a 16-bit value is only ever turned into fp32, as autocast's gradients are."""
    views = views_of(node)
    users = [user for view in views for user in view.users if user not in views]
    return (
        value(node).dtype.itemsize == 2
        and all(packet(user) in CASTS and value(user).dtype == torch.float32 for user in users)
        and not any(view.target is aten.view.dtype for view in views)
    )

"""Works out which rows can add to a result, so that the loops may skip the others.

A row of a result is of no account in two cases:

- it is zero. A label of -100 zeroes its row's upstream gradient, and ``propagate_scale`` shows
  that this factor reaches the gradients of the hidden states and the weights;
- nothing reads it, as when the row's loss is masked before it is summed.

Both are traced back to *early* values, which wait for no loop and no tangent. So one mask, made
before the first loop, serves them all. Below, a mask is a boolean node that is true wherever a
value may matter, and None means everywhere.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

import fxgraft
from fxgraft.graph import (
    closure,
    guess_size,
    is_backward,
    is_pointwise,
    is_tangent,
    is_tensor,
    numel,
    packet,
    reads_only_sizes,
    same_size,
    shape,
    value,
)
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit.packing import to_base
from fxgraft_chunking.plan.deferral import propagate
from fxgraft_chunking.plan.placement import Operand
from fxgraft_chunking.plan.region import Region
from fxgraft_chunking.rules.families import CASTS, MATMULS, RESHAPES, aten
from fxgraft_chunking.rules.scale_rules import is_zero

Mask = Node | None
_COPIES = (aten.alias, aten.clone, aten.detach)
_MOVES = (*RESHAPES, aten.expand, aten.permute, aten.slice, aten.select)
_KEEP_FINITE = (*_COPIES, *CASTS, *RESHAPES, aten.select, aten.neg, aten.add, aten.sub, aten.mul)
_MOST_FACTORS = 3


class LiveRows:
    """It adds nodes at the editor's place. Those that end up unused never leave the excerpt."""

    def __init__(
        self,
        region: Region,
        ctx: fxgraft.Context,
        zeros: Collection[Node] = (),
        by_value: bool = True,
    ) -> None:
        """``zeros`` are tangents that are taken to be zero.

        Without ``by_value``, only what is selected away counts as zero, and no product does.
        """
        self._zeros, self._by_value = zeros, by_value
        self._region, self._editor, self._ctx = region, region.editor, ctx
        tangents = filter(is_tangent, region.seed.graph.nodes)
        self._late = closure([*region.costly, *tangents], lambda node: node.users)
        self._nonzero = functools.cache(self._find_nonzero)
        self._nonzero_rows = functools.cache(self._find_nonzero_rows)
        self.unread: set[Node] = set()
        """The results whose skipped rows are not zero. They get ones, of which a log is finite."""

    def mask(self, results: Iterable[Node]) -> Mask:
        """For each base row, whether it may add to one of ``results``."""
        masks = []
        for node in results:
            if not self._region.outside_users(node):
                continue  # only a later loop reads it, and skips the same rows
            if mask := node in self._region.layouts and self._read_rows(node):
                self.unread.add(node)
            masks.append(mask or self._nonzero_rows(node))
            if masks[-1] is None:
                return None
        return self._any([*masks, *self._not_finite()]) if masks else None

    def has_zero_factor(self, gradients: Iterable[Node], zeros: Collection[Node]) -> Mask:
        """A scalar: whether some row is zero only as a product with 0. None if none can be."""
        results = [node for node in gradients if self._region.outside_users(node)]
        if not any(map(self._has_row_factor, closure(results, lambda n: n.all_input_nodes))):
            return None
        views = (LiveRows(self._region, self._ctx, zeros, by_value) for by_value in (True, False))
        live, reached = (self._any([*map(view._nonzero_rows, results)]) for view in views)
        if live is None:
            return None
        call = self._editor.call
        return call(aten.any.default, self._all([reached, call(aten.logical_not.default, live)]))

    def _has_row_factor(self, node: Node) -> bool:
        """Whether it multiplies the upstream gradient by an early value, one for each row."""
        if packet(node) is not aten.mul or node not in self._late or not is_backward(node):
            return False
        early = (source for source in node.all_input_nodes if source not in self._late)
        return any(1 < numel(source) <= guess_size(self._region.rows) for source in early)

    def _not_finite(self) -> list[Mask]:
        """Zero times NaN is NaN. So a hidden state that is not finite spoils eager's gradients."""
        region, call, masks = self._region, self._editor.call, []
        for matmul in (n for n in region.members if n in region.costly and packet(n) in MATMULS):
            for source, use in region.members[matmul].inputs.items():
                if source not in self._late and len(shape(source)) == 2:
                    is_finite = call(aten.lt.Scalar, call(aten.abs.default, source), math.inf)
                    is_not = call(aten.logical_not.default, is_finite)
                    masks.append(
                        self._by_row(call(aten.any.dim, is_not, 1 - use.holder, True), use)
                    )
        return [mask for mask in masks if mask is not None]

    def _read_rows(self, member: Node) -> Mask:
        use = Operand.of(self._region.layouts[member], shape(member))
        if not _has_one_per_row(member, use):
            return None
        users = self._region.outside_users(member)
        return self._by_row(self._any([self._read_by(u, member, True) for u in users]), use)

    def _read_by(self, user: Node, node: Node, is_finite: bool) -> Mask:
        """Where ``user`` depends on ``node``. ``is_finite``: whether a skipped row of that is."""
        if user in self._region.members or not is_tensor(user):
            return None
        if not (
            _reshaped(user) is node or (is_pointwise(user) and same_size(shape(user), shape(node)))
        ):
            return None
        own = None
        if packet(user) is aten.where and user.args.count(node) == 1 and user.args[0] is not node:
            own = self._condition(user.args[0], user.args[1] is node)
        elif packet(user) is aten.mul and is_finite:
            own = self._all(self._nonzero(n) for n in user.all_input_nodes if n is not node)
        if own is not None:
            return self._editor.call(aten.expand.default, own, list(shape(node)))
        is_first_log = packet(user) is aten.log and node in self._region.members
        is_finite = is_finite and (packet(user) in _KEEP_FINITE or is_first_log)
        later = (u for u in user.users if not reads_only_sizes(u))
        read = self._any([self._read_by(u, user, is_finite) for u in later])
        return None if read is None else self._editor.reshape(read, shape(node))

    def _condition(self, node: Any, wanted: bool) -> Mask:
        """Where the boolean ``node`` may have the wanted value."""
        if node in self._late or numel(node) == 1:
            return None
        return node if wanted else self._editor.call(aten.logical_not.default, node)

    def _find_nonzero(self, node: Node) -> Mask:
        """Where a value with at most one element for each row may be nonzero, in its shape."""
        if not is_tensor(node) or not 1 < numel(node) <= guess_size(self._region.rows):
            return None
        call = self._editor.call
        if source := _reshaped(node):
            mask = self._nonzero(source)
            return mask and self._editor.reshape(mask, shape(node))
        if packet(node) in _MOVES and node.target is not aten.view.dtype:
            mask = self._nonzero(node.all_input_nodes[0])
            return mask and call(node.target, mask, *node.args[1:], **node.kwargs)
        if node not in self._late:
            is_opaque = packet(node) is aten.full or not self._by_value
            return None if is_opaque else call(aten.ne.Scalar, node, 0)
        if not is_pointwise(node):
            return None
        mask = self._combine(node, self._nonzero, self._condition)
        return None if mask is None else call(aten.expand.default, mask, list(shape(node)))

    def _find_nonzero_rows(self, member: Node) -> Mask:
        """The base rows in which a member, or its share of a sum, may be nonzero."""
        placement = self._region.members[member]
        if placement.result in ("amax", "amin", "logsumexp"):
            return None

        def of_input(source: Node) -> Mask:
            if self._region.is_internal(source, member):
                return self._nonzero_rows(source)
            if source in self._zeros:
                device = value(source).device
                rows = [self._region.rows]
                return self._editor.call(aten.full.default, rows, False, device=device)
            use = placement.inputs.get(source)
            if use is None or not _has_one_per_row(source, use):
                return None
            return self._by_row(self._nonzero(source), use)

        return self._combine(member, of_input, functools.partial(self._condition_rows, member))

    def _condition_rows(self, user: Node, node: Any, wanted: bool) -> Mask:
        while self._region.is_internal(node, user):
            if packet(node) not in (*_MOVES, *_COPIES):
                return None
            user, node = node, node.args[0]
        use = self._region.members[user].inputs.get(node)
        if use is None or not _has_one_per_row(node, use):
            return None
        return self._by_row(self._condition(node, wanted), use)

    def _combine(
        self, node: Node, of_input: Callable[[Node], Mask], condition: Callable[[Any, bool], Mask]
    ) -> Mask:
        """The mask of a node's nonzeros, from those of its inputs."""
        if packet(node) in (*_MOVES, *_COPIES, *CASTS) and node.target is not aten.view.dtype:
            return of_input(node.all_input_nodes[0])
        if packet(node) is aten.where:
            branches: Any = zip(node.args[1:], (True, False))
            return self._any(
                [
                    self._all([condition(node.args[0], wanted), of_input(branch)])
                    for branch, wanted in branches
                    if not is_zero(branch)
                ]
            )
        masks = {s: mask for s in node.all_input_nodes if (mask := of_input(s)) is not None}
        return self._all(self._any([masks[s] for s in f]) for f in self._factors(node, masks))

    def _factors(self, node: Node, inputs: Mapping[Node, Node]) -> list[Sequence[Node]]:
        """The smallest sets of these inputs that make the node zero if all of them are."""
        found: list[Sequence[Node]] = []
        for count in range(1, min(len(inputs), _MOST_FACTORS) + 1):
            for chosen in itertools.combinations(inputs, count):
                if not any(set(known) <= set(chosen) for known in found):
                    try:
                        propagate(node, dict.fromkeys(chosen, fxgraft.Scale("row")), self._ctx)
                    except Declined:
                        continue
                    found.append(chosen)
        return found

    def _by_row(self, mask: Mask, use: Operand) -> Mask:
        """A mask with one element for each row of ``use``, spread over the base rows."""
        if mask is None:
            return None
        editor, dims = self._editor, [dim for dim in use.dims if dim is not None]
        mask = editor.permute(mask, [*dims, *(d for d in range(len(shape(mask))) if d not in dims)])
        mask = editor.reshape(mask, [1 if d is None else n for d, n in zip(use.dims, use.grid)])
        mask = editor.call(aten.expand.default, mask, list(use.grid))
        # Inductor writes C++ that does not compile for a slice_scatter of comparisons.
        spread = to_base(editor, use.order, editor.cast(mask, torch.float32))
        return editor.call(aten.ne.Scalar, spread, 0)

    def _any(self, masks: Sequence[Mask]) -> Mask:
        either = functools.partial(self._editor.call, aten.logical_or.default)
        return (
            None if not masks or None in masks else functools.reduce(either, dict.fromkeys(masks))
        )

    def _all(self, masks: Iterable[Mask]) -> Mask:
        known = dict.fromkeys(mask for mask in masks if mask is not None)
        both = functools.partial(self._editor.call, aten.logical_and.default)
        return functools.reduce(both, known) if known else None


def _reshaped(node: Node) -> Any:
    """The input that ``node`` holds whole in another shape, if it does."""
    source: Any = node.args[packet(node) is aten.select_scatter] if node.args else None
    if packet(node) in (aten.select, aten.select_scatter):
        return source if same_size([value(source).numel()], [value(node).numel()]) else None
    return source if packet(node) in RESHAPES and node.target is not aten.view.dtype else None


def _has_one_per_row(node: Node, use: Operand) -> bool:
    others = [size for dim, size in enumerate(shape(node)) if dim not in use.dims]
    return use.inner == 1 and same_size([math.prod(others)], [1])

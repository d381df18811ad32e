"""Picks rows of lazy logits by picking them from the matmul's operand.

``logits[mask]`` works across rows, so it cannot be split by them. ``hidden[mask] @ weight.T`` has
the same numbers, and skips the other rows too. The backward spreads those rows' gradient among
rows of zeros, and its matmuls and sums leave the zeros out again. Only how a value is computed
changes: autograd still sees the logits being indexed.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxgraft.graph import is_custom_op
from fxgraft_lazy import internals
from fxgraft_lazy.handles import bare, memory_of, pending
from fxgraft_lazy.layouts import Layout
from fxgraft_lazy.record import Entry, Unrecordable, Value, largest, replaced
from fxgraft_lazy.tracing import call, named, snapshot, trace

aten = torch.ops.aten
_COPIES = {aten.clone, aten._to_copy}
_SOFTMAXES = {aten._softmax, aten._log_softmax}
_SOFTMAX_GRADIENTS = {aten._softmax_backward_data, aten._log_softmax_backward_data}
_SLICES = {aten.slice_backward: aten.slice.Tensor, aten.select_backward: aten.select.int}
_LINEAR = {aten.mul, aten.div, aten.neg, aten.tanh_backward, aten.sigmoid_backward}
_LINEAR |= _COPIES | _SOFTMAX_GRADIENTS
"""A row of zeros in their first operand gives a row of zeros."""


def picked(op: internals.Op, args: Sequence[Any]) -> Value | None:
    """The result of an op that picks whole rows of a wide value, by real indices."""
    if op is aten.index_select.default and args[1] >= 0 and args[2].dim() == 1:
        index = [*[None] * args[1], args[2]]
    elif op is aten.index.Tensor:
        index = args[1]
    else:
        return None
    if not memory_of(args[0]) or not args[0]._value.is_wide or pending(index):
        return None
    value = args[0]._value
    try:
        ids = _indexed(_numbers(value.layout), replaced(torch.Tensor, bare, index))
        with internals.plain_torch():
            flat = ids.flatten()
        return _reshaped(_rows(value, flat), [*ids.shape, value.layout.shape[-1]])
    except Unrecordable:
        return None


def skipping_zeros(entry: Entry) -> Value | None:
    """The result of a backward's matmul or sum over rows, if its operand has rows of zeros."""
    if not entry.is_backward or entry.after:
        return None
    try:
        if entry.op is aten.mm.default:
            return _product(entry, 0) or _product(entry, 1)
        return _sum(entry) if entry.op in (aten.sum.default, aten.sum.dim_IntList) else None
    except Unrecordable:
        return None


# The forward


def _rows(value: Value, ids: torch.Tensor) -> Value:
    """The rows of ``value`` that ``ids`` numbers, as a matrix.

    Raises Unrecordable unless every step from the matmul to ``value`` keeps rows apart.
    """
    maker, places = value.base.entry, _places(value)
    with internals.plain_torch():
        ids = places[ids]
        # The backward asks for the forward's rows again, and must not repeat their matmul.
        for index, known, reference in maker.picked:
            if index == value.base.index and (entry := reference()) and torch.equal(known, ids):
                return Value(entry)
    if maker.after:
        raise Unrecordable
    if maker.op in (aten.mm.default, aten.addmm.default):
        *bias, hidden, weight = maker.args
        if hidden.is_wide or any(b.layout.rank > 1 for b in bias):
            raise Unrecordable
        rows = call(maker.op, *bias, _select(hidden, 0, ids), weight, **maker.kwargs)
    else:
        rows = _on_rows(value.base, ids, {})
    alive = (known for known in maker.picked if known[-1]())
    maker.picked[:] = [*alive, (value.base.index, ids, weakref.ref(rows.entry))]
    return rows


def _on_rows(result: Value, ids: torch.Tensor, given: dict[Value, Value]) -> Value:
    """Repeat an op that keeps rows apart, on some rows. ``given`` has those of some inputs."""
    entry = result.entry
    if is_custom_op(entry.op):
        return _custom_on_rows(result, ids, given)
    shape, arguments = result.layout.shape, _row_wise_arguments(entry)

    def operand(value: Value) -> Value:
        if value in given:
            return given[value]
        if value.layout.rank <= 1 and not value.entry.is_heavy:
            return value
        if not value.is_wide or value.layout.shape != shape:
            raise Unrecordable
        return _rows(value, ids)

    return call(entry.op, **replaced(Value, operand, arguments))


def _custom_on_rows(result: Value, ids: torch.Tensor, given: dict[Value, Value]) -> Value:
    """Its operands keep their ranks, with all the rows in the last dimension that held any."""
    entry, (*leading, width) = result.entry, result.layout.shape
    dims = [dim for dim, size in enumerate(leading) if size > 1]
    head = largest(entry.heads)
    answers = head.rules.rows(entry.op, entry.args, entry.kwargs, head.shape[-1])
    if len(answers) != len(dims) or "size" in named(entry.op, entry.args, entry.kwargs):
        raise Unrecordable
    for dim, answer in zip(dims, answers):
        is_alike = answer.operands == dict.fromkeys(answers[0].operands, dim)
        if not is_alike or answer.results[result.index : result.index + 1] != (dim,):
            raise Unrecordable
    few = [len(ids) if dim == dims[-1] else 1 for dim in range(len(leading))]

    def operand(position: int, value: Value) -> Value:
        rest = value.layout.shape[len(leading) :]
        if position not in answers[0].operands:
            if value.entry.is_heavy or value in given:
                raise Unrecordable
            return value
        if list(value.layout.shape[: len(leading)]) != leading:
            raise Unrecordable
        if not value.entry.is_heavy and value not in given:
            rows = _select(_reshaped(value, [math.prod(leading), *rest]), 0, ids)
        elif len(rest) == 1:
            rows = given.get(value) or _rows(value, ids)
        else:
            raise Unrecordable
        return _reshaped(rows, [*few, *rest])

    operands = {value: operand(position, value) for position, value in enumerate(entry.inputs)}
    args, kwargs = replaced(Value, operands.__getitem__, (entry.args, entry.kwargs))
    rows = Value(trace(entry.op, args, kwargs)[0], result.index)
    if rows.layout.shape != (*few, width) or not rows.layout.is_contiguous:
        raise Unrecordable
    return call(aten.view.default, rows, [len(ids), width])


def _row_wise_arguments(entry: Entry) -> dict[str, Any]:
    if entry.op is None or len(entry.results) > 1:
        raise Unrecordable
    packet, arguments = entry.op.overloadpacket, named(entry.op, entry.args, entry.kwargs)
    if packet in _SOFTMAXES | _SOFTMAX_GRADIENTS:
        if arguments["dim"] in (-1, entry.results[0].layout.rank - 1):
            return arguments | {"dim": -1}
    elif packet in _COPIES or torch.Tag.pointwise in entry.op.tags:
        return arguments
    raise Unrecordable


# The backward


class _Parts(NamedTuple):
    """A gradient as a sum."""

    spread: list[tuple[torch.Tensor, Value]]
    """Matrices, each with the numbers of the rows that it is added to."""
    rest: Value | None
    """What is added to every row, in the gradient's shape."""


def _parts(value: Value, known: dict[Value, _Parts]) -> _Parts:
    if value not in known:
        known[value] = _Parts([], value)
        if value.is_wide and value.entry.is_backward and _is_reshaped(value):
            try:
                spread, rest = _parts_of_result(value.base.entry, known)
            except Unrecordable:
                return known[value]
            if spread:
                known[value] = _Parts(spread, rest and _reshaped(rest, value.layout.shape))
    return known[value]


def _parts_of_result(entry: Entry, known: dict[Value, _Parts]) -> _Parts:
    if entry.op is None or not entry.inputs or len(entry.results) > 1:
        raise Unrecordable
    packet, first, result = entry.op.overloadpacket, entry.args[0], entry.results[0].layout
    if packet in (aten.index_put, aten.index_add):
        return _Parts([_spread(entry)], None)
    if is_custom_op(entry.op) and not entry.after:
        return _custom_parts(entry, known)
    if entry.after or not isinstance(first, Value):
        raise Unrecordable
    if packet is aten.add and not entry.kwargs and len(entry.inputs) == 2:
        if any(term.layout.shape != result.shape for term in entry.inputs):
            raise Unrecordable
        terms = [_parts(term, known) for term in entry.inputs]
        spread = [part for term in terms for part in term.spread]
        return _Parts(spread, _total([term.rest for term in terms]) if spread else None)
    if packet not in _SLICES and (packet not in _LINEAR or first.layout.shape != result.shape):
        raise Unrecordable
    spread, rest = _parts(first, known)
    if not spread:
        raise Unrecordable
    if packet in _SLICES:
        _, _, dim, *bounds = entry.args
        if dim % result.rank == result.rank - 1:
            raise Unrecordable
        numbers = _numbers(result)
        with internals.plain_torch():
            places = _SLICES[packet](numbers, dim % result.rank, *bounds).flatten()
            spread = [(places[ids], rows) for ids, rows in spread]
    else:
        spread = [(ids, _on_rows(Value(entry), ids, {first: rows})) for ids, rows in spread]
    return _Parts(spread, rest and call(entry.op, rest, *entry.args[1:], **entry.kwargs))


def _custom_parts(entry: Entry, known: dict[Value, _Parts]) -> _Parts:
    """``propagate_scale`` shows that rows of zeros stay zero, but not that the op is additive."""
    gradient = next((value for value in entry.inputs if _parts(value, known).spread), None)
    if gradient is None:
        raise Unrecordable
    [(ids, rows), *others], rest = _parts(gradient, known)
    with internals.plain_torch():
        is_sum = others or rest or len(ids.unique()) < len(ids)
    if is_sum or not largest(entry.heads).rules.scales(
        entry.op, entry.args, entry.kwargs, gradient
    ):
        raise Unrecordable
    return _Parts([(ids, _on_rows(Value(entry), ids, {gradient: rows}))], None)


def _spread(entry: Entry) -> tuple[torch.Tensor, Value]:
    """The rows that the backward of a pick adds to zeros."""
    given, result = named(entry.op, entry.args, entry.kwargs), entry.results[0].layout
    if given.get("accumulate"):
        index, rows = given["indices"], given["values"]
    elif "source" in given and given["dim"] >= 0 and given.get("alpha", 1) == 1:
        index, rows = [*[None] * given["dim"], given["index"]], given["source"]
    else:
        raise Unrecordable
    is_zeros = given["self"].entry.op in (aten.new_zeros.default, aten.zeros.default)
    if entry.after or not is_zeros:
        raise Unrecordable
    ids = _indexed(_numbers(result), replaced(Value, _real, index))
    if rows.layout.shape != (*ids.shape, result.shape[-1]):
        raise Unrecordable
    with internals.plain_torch():
        ids = ids.flatten()
    return ids, _reshaped(rows, [len(ids), result.shape[-1]])


def _product(entry: Entry, side: int) -> Value | None:
    """``side`` is the operand that may be a gradient with rows of zeros, or its transpose."""
    operand, other = entry.args[side], entry.args[1 - side]
    is_transposed = not operand.layout.is_contiguous
    spread, rest = _parts(call(aten.t.default, operand) if is_transposed else operand, {})
    if not spread:
        return None

    def times(gradient: Value, other: Value) -> Value:
        gradient = call(aten.t.default, gradient) if is_transposed else gradient
        return call(entry.op, *((other, gradient) if side else (gradient, other)))

    total = rest and times(rest, other)
    for ids, rows in spread:
        if is_transposed != bool(side):  # the matmul sums over the rows
            total = _total([total, times(rows, _select(other, side, ids))])
        else:
            total = total or call(
                aten.new_zeros.default, other, list(entry.results[0].layout.shape)
            )
            index = snapshot(ids, entry.heads)
            total = call(aten.index_add.default, total, side, index, times(rows, other))
    return total


def _sum(entry: Entry) -> Value | None:
    given = named(entry.op, entry.args, entry.kwargs)
    source, rank = given["self"], given["self"].layout.rank
    dims = {dim % rank for dim in given.get("dim") or range(rank)} if rank else set()
    if rank < 2 or not dims >= set(range(rank - 1)):
        return None
    spread, rest = _parts(source, {})
    if not spread:
        return None
    over, shape = [0, 1] if rank - 1 in dims else [0], entry.results[0].layout.shape
    sums = [call(aten.sum.dim_IntList, rows, over, **entry.kwargs) for _, rows in spread]
    terms = [rest and call(entry.op, rest, *entry.args[1:], **entry.kwargs)]
    return _total([*terms, *(_reshaped(term, shape) for term in sums)])


def _total(terms: Sequence[Value | None]) -> Value | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(functools.partial(call, aten.add.Tensor), present) if present else None


# Row numbers


def _numbers(like: Layout) -> torch.Tensor:
    """The number of each row, in the shape of all but the last dimension."""
    leading, device = like.shape[:-1], like.device
    with internals.plain_torch():
        return torch.arange(math.prod(leading), device=device).view(leading)


def _indexed(numbers: torch.Tensor, index: Sequence[torch.Tensor | None]) -> torch.Tensor:
    try:
        with internals.plain_torch():
            return aten.index.Tensor(numbers, index)
    except (IndexError, RuntimeError) as error:  # it reaches into the rows, or it is wrong
        raise Unrecordable from error


def _places(value: Value) -> torch.Tensor:
    """For each row of a view, the number of that row in its base."""
    view, base = value.layout, value.base.layout
    if not (view.rank and base.rank):
        raise Unrecordable
    width = base.shape[-1]
    *steps, offset = *view.strides[:-1], view.offset
    is_whole_rows = (view.dtype, view.shape[-1], view.strides[-1]) == (base.dtype, width, 1)
    if not (is_whole_rows and base.is_contiguous) or any(n % width for n in (*steps, offset)):
        raise Unrecordable
    numbers, leading = _numbers(base), view.shape[:-1]
    with internals.plain_torch():
        return numbers.as_strided(leading, [n // width for n in steps], offset // width).flatten()


def _is_reshaped(value: Value) -> bool:
    """Whether it has the rows of its base, in the same order."""
    view, base = value.layout, value.base.layout
    is_alike = (view.numel, view.dtype, view.shape[-1:]) == (
        base.numel,
        base.dtype,
        base.shape[-1:],
    )
    return is_alike and view.is_contiguous and base.is_contiguous


def _real(value: Value) -> torch.Tensor:
    if value.entry.snapshot is None:
        raise Unrecordable
    return value.entry.snapshot.tensor


def _select(value: Value, dim: int, ids: torch.Tensor) -> Value:
    return call(aten.index_select.default, value, dim, snapshot(ids, value.entry.heads))


def _reshaped(value: Value, shape: Sequence[int]) -> Value:
    if value.layout.shape == tuple(shape):
        return value
    if not value.layout.is_contiguous:
        value = call(aten.clone.default, value, memory_format=torch.contiguous_format)
    return call(aten.view.default, value, list(shape))

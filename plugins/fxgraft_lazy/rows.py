"""Picks rows of lazy logits by picking them from the matmul's operand.

``logits[mask]`` works across rows, so chunking could not follow it. ``hidden[mask] @ weight.T`` has
the same numbers, and skips the other rows too.
"""

from __future__ import annotations

from typing import Any

import torch

from fxgraft_lazy.recording import record
from fxgraft_lazy.tape import Entry, Rows, Tape, Value, instances, replaced
from fxgraft_lazy.tracing import Unrecordable


def picks_rows(value: Value, index: Any) -> tuple[Any, ...] | None:
    """The index for all but the last dimension, if it has a tensor and leaves that one whole."""
    items = list(index) if isinstance(index, tuple) else [index]
    while items and (
        items[-1] is ... or (isinstance(items[-1], slice) and items[-1] == slice(None))
    ):
        items.pop()
    masks = [
        item for item in items if torch.is_tensor(item) and item.dtype in (torch.bool, torch.uint8)
    ]
    dims = sum(item is not None for item in items) + sum(mask.dim() - 1 for mask in masks)
    is_plain = all(isinstance(item, (int, slice, torch.Tensor)) or item is None for item in items)
    return (
        tuple(items)
        if is_plain and instances(torch.Tensor, items) and dims < value.fake.dim()
        else None
    )


def pick_rows(tape: Tape, value: Value, index: tuple[Any, ...]) -> Value:
    """Raises Unrecordable unless every step from the matmul to ``value`` keeps rows apart."""
    *leading, width = value.fake.shape
    ids = torch.arange(value.fake.numel() // max(width, 1), device=value.fake.device).view(leading)[
        index
    ]
    rows = _rows(tape, value, ids.flatten())
    return record(tape, torch.Tensor.view, (rows, *ids.shape, width), {})


def _rows(tape: Tape, value: Value, ids: torch.Tensor) -> Value:
    """The rows of ``value`` that ``ids`` numbers, as a matrix."""
    maker = next(e for e in tape.entries if any(v.storage is value.storage for v in e.outputs))
    if maker.rows is Rows.MIXED or any(value.storage in entry.written for entry in tape.entries):
        raise Unrecordable
    ids = _in_rows_of(maker.result.fake, value.fake).flatten()[ids]
    with maker.mode._replace(grad=torch.is_grad_enabled() and value.fake.requires_grad).entered():
        if maker.rows is Rows.PRODUCT:
            return _product(tape, maker, ids)
        pending = [source for source in maker.inputs if source.snapshot is None]
        if len(pending) < len(maker.inputs) and any(
            v.fake.dim() > 1 for v in maker.inputs if v not in pending
        ):
            raise Unrecordable
        picked = {source: _rows(tape, source, ids) for source in pending}
        if maker.rows is Rows.COPIED:
            return picked[pending[0]]
        args, kwargs = replaced(Value, lambda v: picked.get(v, v), (maker.args, maker.kwargs))
        return record(tape, maker.function, args, kwargs)


def _in_rows_of(base: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """For each row of ``view``, the number of that row in ``base``."""
    width = base.shape[-1]
    *steps, offset = *view.stride()[:-1], int(view.storage_offset())
    is_whole_rows = (view.dtype, view.shape[-1], view.stride(-1)) == (base.dtype, width, 1)
    if not (is_whole_rows and base.is_contiguous()) or any(n % width for n in (*steps, offset)):
        raise Unrecordable
    numbers = torch.arange(base.numel() // width, device=base.device)
    return numbers.as_strided(view.shape[:-1], [step // width for step in steps], offset // width)


def _product(tape: Tape, maker: Entry, ids: torch.Tensor) -> Value:
    args = list(maker.args)
    position = int(maker.function is torch.ops.aten.addmm.default)  # whose first is the bias
    hidden = args.pop(position)
    limits = [1, 2] if position else [2, 1]
    if any(isinstance(v, Value) and v.fake.dim() > most for v, most in zip(args, limits)):
        raise Unrecordable
    args.insert(position, hidden.snapshot.flatten(0, -2)[ids])
    return record(tape, maker.function, args, maker.kwargs)

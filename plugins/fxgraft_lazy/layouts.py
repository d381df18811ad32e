"""What is known of a tensor before it has values, and how an op's results follow from that."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxgraft_lazy import internals


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, t: torch.Tensor) -> Layout:
        return cls(tuple(t.shape), t.stride(), int(t.storage_offset()), t.dtype, t.device)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return is_contiguous(self.shape, self.strides)


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(n == 1 or strides[dim] == math.prod(shape[dim + 1 :]) for dim, n in enumerate(shape))


class Operand(NamedTuple):
    """Stands for a tensor among an op's arguments."""

    position: int


class Outcome(NamedTuple):
    layouts: tuple[Layout, ...]
    owners: tuple[int | None, ...]
    """For each result, the position of the operand whose memory it shares."""
    kind: type | None
    """Whether they come as a list or a tuple. None for one tensor by itself."""


def outcome(op: internals.Op, args: Any, kwargs: Any, operands: Sequence[Layout]) -> Outcome | None:
    """None if it depends on the data, or is an error, or is not just dense tensors."""
    arguments = frozen(args), tuple((name, frozen(item)) for name, item in kwargs.items())
    return _outcome(op, *arguments, tuple(operands), torch.get_default_dtype())


def frozen(item: Any) -> Any:
    """Each with its type, since 1, 1.0 and True are equal as keys and promote differently."""
    is_list = type(item) in (list, tuple)
    return type(item), tuple(map(frozen, item)) if is_list else item


def thawed(argument: Any, operands: Sequence[Any]) -> Any:
    kind, item = argument
    if kind in (list, tuple):
        return kind(thawed(inner, operands) for inner in item)
    return operands[item.position] if kind is Operand else item


@functools.lru_cache(maxsize=128)
def _outcome(
    op: internals.Op, args: Any, kwargs: Any, operands: Sequence[Layout], default: torch.dtype
) -> Outcome | None:
    """A fake op takes about a millisecond. The cache is for one step, as sizes may never recur."""
    try:
        with internals.faking():
            fakes = list(map(fake, operands))
            returned = op(*thawed(args, fakes), **{k: thawed(v, fakes) for k, v in kwargs})
    except Exception:
        return None
    kind = list if isinstance(returned, list) else tuple if isinstance(returned, tuple) else None
    results = [returned] if kind is None else returned
    if not (results and all(torch.is_tensor(t) and internals.is_dense(t) for t in results)):
        return None
    with internals.plain_torch():
        positions = {internals.address(tensor): position for position, tensor in enumerate(fakes)}
        owners = tuple(positions.get(internals.address(result)) for result in results)
        return Outcome(tuple(map(Layout.of, results)), owners, kind)


def fake(layout: Layout) -> torch.Tensor:
    shape, strides, offset, dtype, device = layout
    if not offset:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides))
    return torch.empty(offset + span, dtype=dtype, device=device).as_strided(shape, strides, offset)

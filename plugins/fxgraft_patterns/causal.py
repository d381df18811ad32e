"""Turns an attention mask that is causal at every size into ``is_causal``, so it is never made.

Hugging Face models build their mask from ranges of positions, since a compiled graph cannot look
at data. The proof follows those ranges through the ops, with no tensor computed.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

import fxgraft
from fxgraft.graph import arguments, is_tensor, packet, same_size, shape, value, views_of, written

aten = torch.ops.aten
_SAME = (aten.detach, aten.alias, aten.clone, aten.contiguous, aten.to, aten._to_copy, aten.expand)
_FILLS = {aten.ones: 1, aten.new_ones: 1, aten.ones_like: 1, aten.zeros: 0, aten.new_zeros: 0}
_AND = (aten.__and__, aten.bitwise_and, aten.logical_and)
_ORDERS = {aten.le: (0, 1, 0), aten.ge: (1, 0, 0), aten.lt: (0, 1, 1), aten.gt: (1, 0, 1)}
"""For each comparison: the smaller operand, the larger, and by how much at least."""
_DEEPEST = 200


class Ramp(NamedTuple):
    """Each element is ``start`` plus its index along ``dim``, which counts from the right."""

    start: int
    dim: int | None = None
    """None for a constant."""


CAUSAL = "causal"
"""True where the last index is at most the one before it."""


def has_masked_attention(gm: GraphModule) -> bool:
    """With a mask that the graph makes itself."""
    masks = (
        node.kwargs.get("attn_mask", node.args[3] if len(node.args) > 3 else None)
        for node in gm.graph.nodes
        if "scaled_dot_product_attention" in getattr(node.target, "__name__", "")
    )
    return any(isinstance(mask, Node) and mask.op != "placeholder" for mask in masks)


def use_is_causal(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    calls = gm.graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    )
    prover, changed = _Prover(), []
    for call in calls:
        named = arguments(call)
        mask, lengths = named["attn_mask"], [shape(named[name])[-2] for name in ("query", "key")]
        if mask is None or named["is_causal"] or value(mask).dtype != torch.bool:
            continue
        is_square = same_size(shape(mask)[-2:], lengths) and same_size(lengths, lengths[::-1])
        if is_square and prover.of(mask) == CAUSAL:
            call.args = (*call.args[:3], None, named["dropout_p"], True)
            call.kwargs = {k: v for k, v in call.kwargs.items() if k in ("scale", "enable_gqa")}
            changed.append((call, mask))
    if changed:
        call, mask = changed[0]
        message = (
            f"the mask {list(shape(mask))} is causal, so {len(changed)} attention calls need none"
        )
        ctx.remark("applied", message, call)
    return bool(changed)


class _Prover:
    def __init__(self) -> None:
        self._depth = 0
        self.of = functools.cache(self._of)

    def _of(self, item: Any) -> Ramp | str | None:
        if type(item) in (int, bool):
            return Ramp(int(item))
        if not (isinstance(item, Node) and is_tensor(item)) or self._depth > _DEEPEST:
            return None
        is_written = any(written(user) for view in views_of(item) for user in view.users)
        if is_written or value(item).dtype not in (torch.int64, torch.bool) or packet(item) is None:
            return None
        self._depth += 1
        found = self._derive(item, packet(item), arguments(item))
        self._depth -= 1
        if (
            isinstance(found, Ramp)
            and found.dim is not None
            and same_size([shape(item)[found.dim]], [1])
        ):
            found = Ramp(found.start)
        if isinstance(found, Ramp) and value(item).dtype == torch.bool:
            return Ramp(int(bool(found.start))) if found.dim is None else None
        return found

    def _derive(self, node: Node, op: Any, named: dict[str, Any]) -> Ramp | str | None:
        if op in _FILLS:
            return Ramp(_FILLS[op])
        if op is aten.arange:
            start = named.get("start", 0)
            return Ramp(start, -1) if type(start) is int and named.get("step", 1) == 1 else None
        if not isinstance(source := named.get("self"), Node) or (first := self.of(source)) is None:
            return None
        keeps_its_sides = same_size(shape(source)[-2:], shape(node)[-2:])
        if op in _AND:
            both = {first, self.of(named["other"])} - {Ramp(1)}
            sides = (n for n in (source, named["other"]) if self.of(n) == CAUSAL)
            is_whole = all(same_size(shape(n)[-2:], shape(node)[-2:]) for n in sides)
            return (CAUSAL if both else Ramp(1)) if both <= {CAUSAL} and is_whole else None
        if not isinstance(first, Ramp):
            is_outer = (
                op is aten.unsqueeze and named["dim"] % len(shape(node)) < len(shape(node)) - 2
            )
            is_bool = value(node).dtype == torch.bool
            return first if (op in _SAME or is_outer) and keeps_its_sides and is_bool else None
        if op is aten.tril:
            return CAUSAL if first == Ramp(1) and named["diagonal"] == 0 else None
        return first if op in _SAME else self._of_ramp(node, op, named, first)

    def _of_ramp(self, node: Node, op: Any, named: dict[str, Any], ramp: Ramp) -> Ramp | str | None:
        rank, (start, dim) = len(shape(node)), ramp
        along = named["dim"] % rank - rank if rank and type(named.get("dim")) is int else None
        other = self.of(named["other"]) if "other" in named else None
        if op is aten.unsqueeze and along:
            return Ramp(start, dim and dim - (along >= dim))
        if op is aten.slice:
            skipped = named["start"] or 0
            is_plain = type(skipped) is int and skipped >= 0 and named["step"] == 1
            return (
                ramp
                if dim is None or along != dim
                else Ramp(start + skipped, dim)
                if is_plain
                else None
            )
        if op is aten.cumsum:
            return ramp if ramp == Ramp(0) else None
        if op is aten.diff and named["n"] == 1 and named["append"] is None and dim and along == dim:
            before = named["prepend"]
            is_one = before is None or same_size([shape(before)[dim]], [1])
            return (
                Ramp(1)
                if is_one and (before is None or self.of(before) == Ramp(start - 1))
                else None
            )
        if op is aten.index and None not in (indices := named["indices"]):
            if len(indices) != len(shape(named["self"])) or any(
                value(i).dtype == torch.bool for i in indices
            ):
                return None
            picks = Ramp(0) if dim is None else self.of(indices[dim])
            return (
                Ramp(start + picks.start, picks.dim)
                if isinstance(picks, Ramp) and picks.start >= 0
                else None
            )
        if not isinstance(other, Ramp):
            return None
        if op in (aten.add, aten.sub) and other.dim is None and named.get("alpha", 1) == 1:
            return Ramp(start + other.start * (1 if op is aten.add else -1), dim)
        if op in (aten.eq, aten.ne) and dim is other.dim is None:
            return Ramp((start == other.start) == (op is aten.eq))
        if op in _ORDERS:
            small, large, margin = _ORDERS[op]
            key, query = (ramp, other)[small], (ramp, other)[large]
            is_causal = (key.dim, query.dim) == (-1, -2) and key.start + margin == query.start
            return CAUSAL if is_causal else None
        return None

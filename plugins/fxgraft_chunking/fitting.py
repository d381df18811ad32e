"""Holds a plan against the memory model: takes fewer rows, another strategy, or declines.

Both estimates are of the excerpt, before and after its loops are written. With default options a
plan must not raise the peak. Nor may it hold more between the forward and the backward, since
several forwards may run before one backward.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

import fxgraft
from fxgraft.graph import (
    guess_size,
    is_backward,
    numel,
    shape,
    size_hint,
    size_key,
    timeline,
    value,
    views_of,
)
from fxgraft_chunking.declined import Declined, as_text
from fxgraft_chunking.emit.loops import Written, write_loops
from fxgraft_chunking.plan.excerpt import Excerpt
from fxgraft_chunking.plan.planner import Plan, Planner
from fxgraft_chunking.plan.sizing import SMALL_LOGITS, aligned_rows, fewest_rows, planned_rows
from fxgraft_chunking.runtime.program import loads

# As shares of the unchunked graph's bytes:
_AIM = 0.8
_WORTH_A_MATMUL = 0.9
_NOISE = 1.005
_HELD_SLACK = 1.125
"""Chunking also frees the hidden states early, and a shifted loss has a row less than its width."""
_MOST_ROWS = 1 << 20


class Fit:
    """A plan whose loops are written. Its methods take a row count, or None for this call's."""

    def __init__(self, plan: Plan, written: Written, unchunked: Excerpt) -> None:
        self.plan, self.written = plan, written
        self.spared = plan.deferral.zeros if plan.deferral else []
        """The tangents whose zeros take no memory."""
        self._before, self._nodes = timeline(unchunked.live_nodes()), plan.excerpt.live_nodes()
        self.saving = 0
        self.set_chunk_rows(plan.chunk_rows)

    def set_chunk_rows(self, chunk_rows: int) -> None:
        set_chunk_rows(self.plan, self.written, chunk_rows)
        self._after = timeline(self._nodes, spared=self.spared)

    def peaks(self, rows: int | None = None) -> tuple[int, int]:
        """Unchunked and chunked."""
        at = self._sizes(rows)
        return self._before.peak(at), self._after.peak(at) + self.copied_bytes(rows)

    def copied_bytes(self, rows: int | None = None) -> int:
        """Of the inputs that only a loop reads again in the backward, as a teacher's weights."""
        late = {call for call in self.written.calls if is_backward(call)}
        return sum(
            self._size(value(node).numel(), rows) * value(node).element_size()
            for node in self.plan.excerpt.exposed
            if any(not late.isdisjoint(view.users) for view in views_of(node))
        )

    def harm(self, rows: int | None = None) -> str | None:
        """How the plan would take more memory than the unchunked graph."""
        before, after = self.peaks(rows)
        if after > before * _NOISE:
            return f"chunks and gradients would take {as_text(after)}, against {as_text(before)}"
        held = self.copied_bytes(rows) + sum(
            self._size(result.numel(), rows) * result.element_size()
            for call in self.written.loops
            for spec, result in zip(loads(str(call.args[0])).results, value(call))
            if spec.for_backward and spec.join != "rows"
        )
        if held and held > (before := self._before.held(self._sizes(rows))) * _HELD_SLACK:
            what = "a deferred scale's gradients" if self.plan.deferral else "copies of inputs"
            return (
                f"{what} would hold {as_text(held)} until the backward, "
                f"against {as_text(before)} of logits"
            )
        return None

    def shrink(self, rows: int) -> None:
        """Take fewer rows in a chunk, if that brings the peak to the aim, or below the old one."""
        before, after = self.peaks(rows)
        per_row = max(1, *(scratch.per_row for scratch in self.written.loops.values()))
        seed, present = self.plan.region.seed, min(self.plan.chunk_rows, rows)
        for share in (_AIM, 1):
            fewer = int(present - (after - share * before) / per_row)
            if fewer >= fewest_rows(seed):
                if fewer < present:
                    self.set_chunk_rows(aligned_rows(seed, fewer))
                return

    def _size(self, size: Any, rows: int | None) -> int:
        return guess_size(size, self._assumed(rows))

    def _sizes(self, rows: int | None) -> dict[str, int]:
        return {symbol.name: size for symbol, size in self._assumed(rows).items()}

    def _assumed(self, rows: int | None) -> dict[Any, int]:
        """The value of the row count's largest symbol at which there are that many rows."""
        known = self.plan.region.rows
        if rows is None or isinstance(size_key(known), int):
            return {}

        def at(symbol: Any, count: int) -> int:
            return guess_size(known, {symbol: count})

        symbol = min(sorted(size_key(known).free_symbols, key=str), key=lambda s: at(s, 2))
        slope = max(1, at(symbol, 3) - at(symbol, 2))
        return {symbol: max(2, 2 + (rows - at(symbol, 2)) // slope)}


def set_chunk_rows(plan: Plan, written: Written, chunk_rows: Any) -> None:
    """Also states each loop's scratch, which grows with the sizes that a chunk does not cut."""
    plan.chunk_rows, region = chunk_rows, plan.region
    if isinstance(chunk_rows, int):
        written.set_chunk_rows(chunk_rows)
    rows = torch.sym_max(1, torch.sym_min(chunk_rows, region.rows))
    width = math.prod(size for dim, size in enumerate(shape(region.seed)) if dim != region.dim)
    for call, scratch in written.loops.items():
        call.meta["scratch_bytes"] = scratch.bytes(rows) * width // max(1, guess_size(width))


def fit(seed: Node, planner: Planner, ctx: fxgraft.Context) -> Fit:
    """Raises Declined. It tells the host for which row counts its answer holds."""
    found = write(seed, planner, ctx)
    if ctx.options.chunk_bytes is None:
        if harm := found.harm():
            found = _instead_of(found, harm, planner, ctx)
        _assume_lower_bound(found, ctx)
    before, after = found.peaks()
    found.saving = before - after
    return found


def write(seed: Node, planner: Planner, ctx: fxgraft.Context, **how: Any) -> Fit:
    plan = planner.plan(seed, **how)
    found = Fit(plan, write_loops(plan, ctx, may_skip="dim" not in how), planner.excerpt(seed))
    if ctx.options.chunk_bytes is None:
        found.shrink(planned_rows(plan.region.rows))
    return found


def _instead_of(first: Fit, harm: str, planner: Planner, ctx: fxgraft.Context) -> Fit:
    """A plan that recomputes, if the logits are large now and it saves enough of them."""
    seed, rows = first.plan.seed, first.plan.region.rows
    if limit := next((count for count in _doubling(rows) if not first.harm(count)), None):
        ctx.assume(rows < limit)  # a larger batch is planned again
    if first.plan.deferral and ctx.options.strategy == "auto" and numel(seed) * 4 >= SMALL_LOGITS:
        second = write(seed, planner, ctx, must_recompute=harm)
        before, after = second.peaks()
        if after <= before * _WORTH_A_MATMUL:
            return second
    advice = "Set chunking.chunk_bytes to chunk it anyway"
    raise Declined(f"with {guess_size(rows)} rows, {harm}. {advice}", seed)


def _may_change(rows: Any) -> bool:
    """Not a size that data decides, nor one whose range the user has promised to Dynamo."""
    if isinstance(size_key(rows), int) or size_hint(rows) is None:
        return False
    ranges = rows.node.shape_env.var_to_range
    return not any(ranges[symbol].upper.is_Integer for symbol in size_key(rows).free_symbols)


def _doubling(rows: Any) -> Iterator[int]:
    count = guess_size(rows)
    while _may_change(rows) and (count := 1 << count.bit_length()) <= _MOST_ROWS:
        yield count


def _assume_lower_bound(found: Fit, ctx: fxgraft.Context) -> None:
    rows = found.plan.region.rows
    least = guess_size(rows)
    while _may_change(rows) and least > 2:
        fewer = 1 << ((least - 1).bit_length() - 1)
        if found.harm(fewer):
            ctx.assume(rows >= least)
            break
        least = fewer

"""Words the pass's remarks."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

import fxgraft
from fxgraft.graph import guess_size, nbytes, shape
from fxgraft_chunking import advice
from fxgraft_chunking.declined import Declined, as_text
from fxgraft_chunking.fitting import Fit

NOT_CHUNKED = "the loss is not chunked"
_JOIN_THEM = "Compute the loss inside the compiled function, with no graph break before it"


def chunked(ctx: fxgraft.Context, found: Fit, saved_bytes: int, returned_bytes: int) -> None:
    plan, obstacle = found.plan, found.plan.obstacle
    if obstacle is not None and obstacle.node is not None:
        _decline(ctx, "the scale is not deferred", obstacle)
    chunk_rows, rows = max(1, guess_size(plan.chunk_rows)), guess_size(plan.region.rows)
    chunk_bytes = nbytes(plan.seed) * min(chunk_rows, rows) // rows
    unit = "columns" if plan.region.dim else "rows"
    ctx.remark(
        "applied",
        f"chunked logits {list(shape(plan.seed))} of {as_text(nbytes(plan.seed))}, strategy "
        f"{plan.strategy}, in chunks of {chunk_rows} {unit} ({as_text(chunk_bytes)}); "
        + _effect(saved_bytes)
        + (", and skips rows that do not count" if found.written.skips_rows else "")
        + (f". It recomputes because {obstacle.reason}" if obstacle else ""),
        plan.seed,
        strategy=plan.strategy,
        chunk_rows=chunk_rows,
        chunk_bytes=chunk_bytes,
        saved_bytes=max(0, saved_bytes),
        **advice.as_data(ctx, "leave", returned_bytes),
    )


def sliced(ctx: fxgraft.Context, old: Node, new: Node, saved_bytes: int) -> None:
    ctx.remark(
        "applied",
        f"computes only the {guess_size(shape(new)[0])} rows that are read of logits "
        f"{list(shape(old))}; {_effect(saved_bytes)}",
        new,
        strategy="slice first",
        saved_bytes=max(0, saved_bytes),
    )


def _effect(saved_bytes: int) -> str:
    if saved_bytes < 0:
        return f"takes about {as_text(-saved_bytes)} more"
    return f"saves about {as_text(saved_bytes)}"


def not_chunked(ctx: fxgraft.Context, refusals: Iterable[Declined]) -> None:
    """Two matmuls of one loss meet the same obstacle, which is reported once."""
    for refusal in {(why.reason, str(why.node)): why for why in refusals}.values():
        _decline(ctx, NOT_CHUNKED, refusal)


def no_loss(ctx: fxgraft.Context, logits: Node, size: int) -> None:
    message = f"the logits leave this graph before any loss. {_JOIN_THEM}"
    ctx.remark("declined", message, logits, **advice.as_data(ctx, "leave", size))


def no_matmul(ctx: fxgraft.Context, logits: Node) -> None:
    message = f"the logits enter this graph whole, after their matmul. {_JOIN_THEM}"
    data = advice.as_data(ctx, "enter", nbytes(logits))
    ctx.remark("declined", message, next(iter(logits.users)), **data)


def _decline(ctx: fxgraft.Context, outcome: str, why: Declined) -> None:
    ctx.remark("declined", f"{outcome}: {why.reason}", why.node, on_behalf_of=why.by)

"""Words the pass's remarks."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

import fxgraft
from fxgraft.graph import guess_size, nbytes, shape
from fxgraft_chunking import advice
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.plan.planner import Plan
from fxgraft_chunking.plan.sizing import MIB

NOT_CHUNKED = "the loss is not chunked"
_JOIN_THEM = "Compute the loss inside the compiled function, with no graph break before it"


def chunked(ctx: fxgraft.Context, plan: Plan, returned_bytes: int) -> None:
    size, obstacle = plan.size, plan.obstacle
    if obstacle is not None and obstacle.node is not None:
        _decline(ctx, "the scale is not deferred", obstacle)
    chunk_rows, saved_bytes = max(1, guess_size(size.chunk_rows)), max(0, size.saved_bytes)
    ctx.remark(
        "applied",
        f"chunked logits {list(shape(plan.seed))} of {_as_text(size.whole_bytes)}, strategy "
        f"{plan.strategy}, in chunks of {chunk_rows} rows ({_as_text(size.chunk_bytes)}); "
        f"saves about {_as_text(saved_bytes)}"
        + (f". It recomputes because {obstacle.reason}" if obstacle else ""),
        plan.seed,
        strategy=plan.strategy,
        chunk_rows=chunk_rows,
        chunk_bytes=size.chunk_bytes,
        saved_bytes=saved_bytes,
        **advice.as_data(ctx, "leave", returned_bytes),
    )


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


def _as_text(size: int) -> str:
    return f"{size / MIB:.1f} MiB" if abs(size) >= MIB else f"{size / 1024:.0f} KiB"

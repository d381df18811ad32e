"""Words the plugin's remarks, and warns once of a budget that cannot be met."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Sequence

import fxgraft
from fxgraft.graph import Buffer, is_tensor, shape, source_of
from fxgraft_budget.planning import Round
from fxgraft_budget.step import Run

Edit = tuple[str, str, float]
"""An offer that was taken: its plugin, its kind and its seconds."""
_LISTED = 5
_said: set[str] = set()


def planned(
    ctx: fxgraft.Context,
    current: Round,
    run: Run,
    budget: int,
    untouched: int,
    edits: Sequence[Edit],
    margin: float,
) -> None:
    recomputed = len(run.choice.recomputed - current.step.given)
    counts = Counter((plugin, kind) for plugin, kind, _ in edits)
    means = [f"recomputes {recomputed} values"]
    means += [f"takes {n} of {plugin}'s offers to {kind}" for (plugin, kind), n in counts.items()]
    needed = math.ceil(run.peak * margin)
    ctx.remark(
        "applied",
        f"planned this graph for a peak of about {_mib(run.peak)}, against Inductor's "
        f"{_mib(untouched)}: {', '.join(means)}",
        peak_bytes=run.peak,
        inductor_bytes=untouched,
        budget_bytes=budget or None,
        recomputed=recomputed,
        edits=len(edits),
        seconds=current.search.seconds(run) + sum(seconds for *_, seconds in edits),
    )
    if budget and needed > budget:
        alive = current.step.alive_at_peak(run)
        ctx.remark(
            "declined",
            f"nothing fits {_mib(budget)}, so the smallest plan is used. It needs "
            f"{_mib(needed)}. At its peak it holds {_holders(alive, run.peak)}",
            alive[0].node if alive else None,
            needed_bytes=needed,
        )


def _holders(alive: Sequence[Buffer], peak: int) -> str:
    """Tensors of one line and shape, as those of a model's layers are, go together."""
    counts, sizes = Counter[str](), Counter[str]()
    for buffer in alive:
        assert buffer.node is not None
        place = source_of(buffer.node) or buffer.node.name
        label = f"{list(shape(buffer.node)) if is_tensor(buffer.node) else 'results'} from {place}"
        counts[label] += 1
        sizes[label] += buffer.size
    listed = sizes.most_common(_LISTED)
    parts = [f"{_mib(size)} in {counts[label]} x {label}" for label, size in listed]
    if (rest := peak - sum(size for _, size in listed)) > 0:
        parts.append(f"{_mib(rest)} in other tensors and in scratch space")
    return "; ".join(parts)


def _mib(size: int) -> str:
    """Rounded up, so that what a plan needs can be given as its budget."""
    unit, name = (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    return f"{math.ceil(10 * size / unit) / 10} {name}"


def log_once(remark: fxgraft.Remark) -> None:
    if remark.plugin == "budget" and "needed_bytes" in remark.data and remark.message not in _said:
        _said.add(remark.message)
        logging.getLogger("fxgraft").warning("fxgraft: budget.peak: %s", remark.message)

"""Words the remarks on a plan."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fxgraft.graph import Timeline
from fxgraft.graph.lifetimes import Sizes
from fxgraft.host.plans import Plan
from fxgraft.report import Status

_LISTED = 5
OLDER = "of weights, the optimizer's state and other tensors from before the step"


class Words(NamedTuple):
    status: Status
    message: str
    source: str
    data: dict[str, Any]


def of_plan(plan: Plan | None, step: Timeline, inductor: int, allowed: int) -> Iterator[Words]:
    yield applied("this graph for an estimated", plan, step.peak(), inductor, allowed)
    if 0 < allowed < step.peak():
        yield exceeded(step, allowed)


def applied(subject: str, plan: Plan | None, peak: int, inductor: int, allowed: int) -> Words:
    """``allowed`` is 0 for the smallest plan. No ``plan`` means that the graph is left as it is."""
    counts = Counter[tuple[str, str]]()
    for taken in plan.offers if plan else ():
        counts[taken.plugin, taken.kind] += len(taken.values) * (taken.kind != "recompute")
    recomputed = plan.recomputed if plan else 0
    means = [f"recomputes {recomputed} values"]
    means += [
        f"takes {n} of {plugin}'s offers to {kind}" for (plugin, kind), n in (+counts).items()
    ]
    message = (
        f"planned {subject} peak of "
        f"{_mib(peak)}, against Inductor's {_mib(inductor)}: {', '.join(means)}"
    )
    data = {"peak_bytes": peak, "inductor_bytes": inductor, "budget_bytes": allowed or None}
    data |= {"recomputed": recomputed, "edits": counts.total()}
    return Words("applied", message, "", data | {"seconds": plan.seconds if plan else 0.0})  # type: ignore[operator]


def exceeded(
    step: Timeline,
    allowed: int,
    at: Sizes | None = None,
    beside: Mapping[str, int] | None = None,
    *,
    may_fit: bool = False,
) -> Words:
    """``beside`` has what else is alive at this graph's peak, by a phrase that says what it is."""
    others = {what: size for what, size in (beside or {}).items() if size}
    alive, needed = step.alive_at_peak(at), step.peak(at) + sum(others.values())
    # Tensors of one line and shape, as those of a model's layers are, go together.
    counts, sizes = Counter[str](), Counter[str]()
    for allocation in alive:
        what = (
            "scratch space"
            if allocation.role in ("scratch", "tiled")
            else step.shape_of(allocation, at)
        )
        label = f"{what or 'results'} from {allocation.source or allocation.name}"
        counts[label] += 1
        sizes[label] += step.bytes_of(allocation, at)
    listed = sizes.most_common(_LISTED)
    parts = [f"{_mib(size)} in {counts[label]} x {label}" for label, size in listed]
    if (rest := step.peak(at) - sum(size for _, size in listed)) > 0:
        parts.append(f"{_mib(rest)} in other tensors")
    parts += [f"{_mib(size)} {what}" for what, size in others.items()]
    message = f"nothing fits {_mib(allowed)}, so the smallest plan is used. It needs {_mib(needed)}"
    if may_fit:
        message = (
            f"this step took {_mib(needed)} of {_mib(allowed)}, since it held more than its first "
            "graph could know. Later steps leave room for that"
        )
    message += f". At its peak it holds {'; '.join(parts)}"
    return Words("declined", message, alive[0].source if alive else "", {"needed_bytes": needed})


def _mib(size: int) -> str:
    """Rounded up, so that what a plan needs can be given as its budget."""
    unit, name = (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    return f"{math.ceil(10 * size / unit) / 10} {name}"

"""A timeline as a report stores it: the curve, and what is alive at its peak."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from fxgraft.graph import Allocation, Timeline, timeline
from fxgraft.graph.frozen import Frozen

_POINTS, _MOST_HOLDERS = 240, 12


def curve(graph: Frozen) -> dict[str, Any]:
    """By the model, since no code exists before the last pass."""
    return _curve(timeline(graph.thaw().graph))


def step_of(timelines: Mapping[str, Timeline]) -> Timeline | None:
    step = timelines.get("forward") or timelines.get("inference")
    return step.then(timelines["backward"]) if step and "backward" in timelines else step


def peak(timelines: Mapping[str, Timeline], tiled_bytes: int) -> dict[str, Any] | None:
    """Of the step as it is compiled, given the timeline of each phase."""
    if (step := step_of(timelines)) is None:
        return None
    totals = Counter[str]()
    for allocation in (allocation for allocation in step.allocations if not allocation.is_input):
        totals[allocation.role] += allocation.size
    return {
        "curve": _curve(step),
        "holders": holders(step),
        "saved_bytes": totals["saved"],
        "recomputed_bytes": totals["recomputed"],
        "tiled_bytes": tiled_bytes,
    }


def holders(step: Timeline) -> list[dict[str, Any]]:
    """The largest tensors at the peak. Layers are alike, so they share a line of the list."""
    alike: dict[tuple[str, str, str, str], list[Allocation]] = {}
    for found in step.alive_at_peak():
        key = found.role, _any_layer(found.module), found.source, found.shape
        alike.setdefault(key, []).append(found)
    rows = [
        {
            "state": role,
            "module": group[0].module if len({a.module for a in group}) == 1 else module,
            "source": source,
            "shape": shape,
            "bytes": sum(allocation.size for allocation in group),
            "count": len(group),
        }
        for (role, module, source, shape), group in alike.items()
    ]
    return sorted(rows, key=lambda row: -row["bytes"])[:_MOST_HOLDERS]  # type: ignore[operator]


def _any_layer(module: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in module.split("."))


def _curve(step: Timeline) -> dict[str, Any]:
    live, start = step.live(), step.backward_starts
    width = max(1, math.ceil(len(live) / _POINTS))
    return {
        "peak_bytes": max(live, default=0),
        "live_bytes": [max(live[i : i + width]) for i in range(0, len(live), width)],
        "backward_starts": start and round(start / len(live), 4),
    }

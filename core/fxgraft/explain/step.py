"""The last step of a script, as a report stores it: its memory by role, and what to set."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fxgraft.explain import memory
from fxgraft.graph import Allocation, Timeline
from fxgraft.graph.lifetimes import Sizes, add_up

ROLES = ("weights", "state", "gradient", "saved", "temporary", "eager")
"""From the bottom of a chart to its top."""
_POINTS, _MIB = 240, 1 << 20


@dataclass
class Survey:
    """One captured graph: its timelines by phase, as it is and under the smallest plan."""

    source: str
    present: Callable[[], Mapping[str, Timeline]]
    least: Mapping[str, Timeline] = field(default_factory=dict)
    seconds: float = 0.0
    added_seconds: float = 0.0
    head_bytes: int | None = None
    """Those of the head's weight, if the smallest plan makes its logits lazy."""
    enabled: set[str] = field(default_factory=set)
    """The optional plugins that the smallest plan has used."""


@dataclass
class Call:
    survey: Survey
    sizes: Sizes
    weight_shapes: set[str]
    """Of the parameters whose gradients this call is the first to make."""
    after: int = 0
    """The measured peak of the step in the eager code that follows it."""


@dataclass
class StepLog:
    before: int | None
    """All tensors on the device as the step begins, if that can be read."""
    room: int | None
    calls: list[Call] = field(default_factory=list)
    weights: dict[int, int] = field(default_factory=dict)
    measured: int | None = None
    """The peak of a step that has ended, above ``before``."""


def section(log: StepLog | None, is_out_of_memory: bool) -> dict[str, Any] | None:
    if log is None:
        return None
    present = [call.survey.present() for call in log.calls]
    if (step := _joined(log.calls, present, _eager_bytes(log.calls))) is None:
        return None
    weights = sum(log.weights.values())
    fixed = {"weights": weights, "state": max(0, (log.before or 0) - weights)}
    width = max(1, math.ceil(len(step.steps) / _POINTS))
    live = step.live()
    points = [
        max(range(i, min(i + width, len(live))), key=live.__getitem__)
        for i in range(0, len(live), width)
    ]
    curves = {role: [size] * len(points) for role, size in fixed.items()}
    for role in ROLES[2:]:
        spans = ((a.size, a.first, a.last) for a in step.allocations if _role(a) == role)
        own = add_up(spans, len(live))
        curves[role] = [own[point] for point in points]
    before = sum(fixed.values())
    return {
        "curves": curves,
        "backward_starts": (step.backward_starts or len(live)) / len(live),
        "peak_bytes": before + max(live),
        "measured_bytes": log.measured and before + log.measured,
        "calls": len(log.calls),
        "is_out_of_memory": is_out_of_memory,
        "holders": memory.holders(step),
        "advice": _advice(log, before, step, is_out_of_memory),
    }


def _role(allocation: Allocation) -> str:
    return allocation.role if allocation.role in ROLES else "temporary"


def _joined(
    calls: Sequence[Call], timelines: Sequence[Mapping[str, Timeline]], eager: Sequence[int]
) -> Timeline | None:
    """Each call's forward and the eager code after it, then the backwards in reverse."""
    parts = [(call, step) for call, own in zip(calls, timelines) if (step := memory.step_of(own))]
    after = dict(zip(map(id, calls), eager))
    if not parts:
        return None
    starts = [step.backward_starts or len(step.steps) for _, step in parts]
    length = sum(len(step.steps) + 1 for _, step in parts)
    whole = Timeline([], [""] * length, sum(starts) + len(parts))
    ahead, behind = 0, length
    for (call, step), start in zip(parts, starts):
        behind -= len(step.steps) - start
        places = [*range(ahead, ahead + start), *range(behind, behind + len(step.steps) - start)]
        for found in step.counted():
            is_kept = found.role == "gradient" and found.last == len(places) - 1
            last = (
                length - 1 if is_kept and found.shape in call.weight_shapes else places[found.last]
            )
            if found.role == "saved" and found.last < start < len(places):
                last = behind - 1
            size = step.bytes_of(found, call.sizes)
            shape = step.shape_of(found, call.sizes)
            moved = replace(found, size=size, first=places[found.first], last=last, shape=shape)
            whole.allocations.append(replace(moved, device="cpu"))
        ahead += start + 1
        between = Allocation(
            after[id(call)], ahead - 1, ahead - 1, "eager", source=call.survey.source
        )
        whole.allocations.append(between)
    return whole


def _eager_bytes(calls: Sequence[Call]) -> list[int]:
    """After each call, what was measured beyond all that the calls hold."""
    steps = [memory.step_of(call.survey.present()) for call in calls]
    own = (
        step.held(c.sizes) if step and step.backward_starts else 0 for c, step in zip(calls, steps)
    )
    return [max(0, call.after - held) for call, held in zip(calls, itertools.accumulate(own))]


def _saved(step: Timeline) -> int:
    return sum(allocation.size for allocation in step.allocations if allocation.role == "saved")


def _advice(
    log: StepLog, before: int, present: Timeline, is_out_of_memory: bool
) -> list[dict[str, Any]]:
    """Between the present plan and the smallest, some calls take one and the rest the other."""
    surveys, now = [call.survey for call in log.calls], present.peak()
    # Lazy logits take a copy of the head's weight, its gradient, and a chunk.
    eager = [
        size if survey.head_bytes is None else 2 * survey.head_bytes + _MIB
        for survey, size in zip(surveys, _eager_bytes(log.calls))
    ]
    smallest = _joined(log.calls, [s.least or s.present() for s in surveys], eager)
    if smallest is None or (least := smallest.peak()) > 0.9 * now:
        return []
    slower = sum(s.added_seconds for s in surveys) / (sum(s.seconds for s in surveys) or math.inf)
    enabled = sorted({name for survey in surveys for name in survey.enabled})
    if any(survey.head_bytes is not None for survey in surveys):
        # All that the smallest plan saves beyond the logits is what it recomputes.
        now = min(now, least + max(1, _saved(present) - _saved(smallest)))

    def row(purpose: str, option: str, setting: str, peak: int) -> dict[str, Any]:
        return {
            "purpose": purpose,
            "options": json.dumps({option: setting} | ({"enable": enabled} if enabled else {})),
            "bytes": before + peak,
            "step_bytes": peak,
            "time": 1 + slower * (now - peak) / (now - least),
        }

    needs_help = is_out_of_memory or (log.room is not None and log.room < before + present.peak())
    rows, middle = [], math.ceil((now + least) / 2 / _MIB)
    if needs_help:
        fitting = min(now, max(least, (log.room or 0) - before))
        rows.append(row("to fit this device", "budget.total", "auto", fitting))
    if least < middle * _MIB < now:
        rows.append(row("in between", "budget.peak", f"{middle}MiB", middle * _MIB))
    return [*rows, row("for the least memory", "budget.peak", "min", least)]

"""Plays an order of tasks against the cost model, to see how much communication it exposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fxgraft_overlap.memory import peak_bytes
from fxgraft_overlap.tasks import Task

MAX_SPANS = 100


class Span(NamedTuple):
    begin: float
    end: float
    label: str


class Timeline:
    """One device, and one link that carries collectives in turn. Times are in seconds."""

    def __init__(self, order: Sequence[Task]) -> None:
        self.order = order
        self.compute: list[Span] = []
        self.communication: dict[Task, Span] = {}
        self.issued: dict[Task, float] = {}
        self.exposed = clock = link_free = 0.0
        for task in order:
            ready = clock
            if task.computes:
                self.compute.append(Span(clock, clock + task.seconds, task.nodes[-1].name))
                clock += task.seconds
                continue
            if task.role == "start":
                begin = max(clock, link_free)
                link_free = begin + task.seconds
                self.issued[task] = clock
                self.communication[task] = Span(begin, link_free, task.kind)
            elif task.start is not None:
                ready = self.communication[task.start].end
            elif task.role == "output":
                ready = link_free
            self.exposed += max(0.0, ready - clock)
            clock = max(clock, ready)
        self.total = clock

    def as_json(self) -> dict[str, Any]:
        return {
            "total_us": _microseconds(self.total),
            "exposed_us": _microseconds(self.exposed),
            "peak_bytes": peak_bytes(self.order),
            "compute": _bounded(self.compute),
            "communication": _bounded(list(self.communication.values())),
        }


def _bounded(spans: Sequence[Span]) -> list[dict[str, Any]]:
    """At most ``MAX_SPANS``. Neighbours are merged, and ``busy_us`` leaves out their gaps."""
    size = max(1, math.ceil(len(spans) / MAX_SPANS))
    groups = (spans[first : first + size] for first in range(0, len(spans), size))
    return [
        {
            "start_us": _microseconds(group[0].begin),
            "end_us": _microseconds(group[-1].end),
            "busy_us": _microseconds(sum(span.end - span.begin for span in group)),
            "label": group[0].label + (f" and {len(group) - 1} more" if len(group) > 1 else ""),
        }
        for group in groups
    ]


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)

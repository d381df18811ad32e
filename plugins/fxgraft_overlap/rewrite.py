"""The pass: schedules a graph that has collectives, pins the order and reports the gain."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence

from torch.fx import GraphModule, Node

import fxgraft
from fxgraft.graph import arrange, collective_kind
from fxgraft.inductor.pinning import cannot_pin, pin
from fxgraft.inductor.tlparse import log_graph
from fxgraft_overlap.baseline import baseline
from fxgraft_overlap.costs import CostModel, accelerators
from fxgraft_overlap.memory import extra_bytes
from fxgraft_overlap.scheduler import schedule
from fxgraft_overlap.tasks import Task, make_tasks
from fxgraft_overlap.timeline import Timeline

_NEGLIGIBLE = 0.001
"""The share of the communication that is not worth pinning an order for."""


def overlap(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    first = next((n for n in gm.graph.nodes if collective_kind(n) not in (None, "wait")), None)
    if first is None:
        return False
    room = ctx.memory_room()
    is_full = room == 0 and not ctx.is_planned  # even an order that adds nothing hinders Inductor's
    if reason := "the memory budget leaves no room" if is_full else cannot_pin(gm):
        ctx.remark("declined", f"collectives stay where they are: {reason}", first)
        return False

    answer = ctx.ask("detect_regions", gm=gm)
    regions = [] if answer is None or isinstance(answer.value, fxgraft.Refuse) else answer.value
    costs = CostModel(ctx.options)
    tasks = baseline(make_tasks(gm, regions, costs, owns_inputs=ctx.phase == "backward"))
    cap, limit = ctx.options.max_extra_bytes, "overlap.max_extra_bytes"
    if room is not None and room < cap:
        cap, limit = room, "the room that the memory budget leaves"
    before = Timeline(tasks)
    after = min(Timeline(schedule(tasks, cap)), before, key=lambda timeline: timeline.exposed)

    count = len(after.communication)
    transfers = sum(task.seconds for task in after.communication)
    timelines = {"before": before.as_json(), "after": after.as_json()}
    extra = extra_bytes(before.order, after.order)
    data = {
        "collectives": count,
        "regions": len(regions),
        "exposed_before_us": timelines["before"]["exposed_us"],
        "exposed_after_us": timelines["after"]["exposed_us"],
        "extra_bytes": extra,
        "max_extra_bytes": cap,
        "timeline": timelines,
    }
    subject = f"{count} collective{'s' if count > 1 else ''}"
    if after.exposed >= transfers * (1 - _NEGLIGIBLE):
        reason = _why_exposed(tasks, after, f"{limit}, which is {_size(cap)}")
        message = f"{subject} left exposed for an estimated {_time(after.exposed)}: {reason}"
        ctx.remark("declined", message, first, **data)
        return False

    log_graph("fxgraft_overlap_before", gm)
    arrange(gm.graph, [node for task in after.order for node in task.nodes])
    pin(gm.graph, _held(after))
    log_graph("fxgraft_overlap_after", gm)
    message = (
        f"scheduled {subject}: estimated exposed communication {_time(before.exposed)} before, "
        f"{_time(after.exposed)} after, for {_size(extra)} of extra memory "
        f"(cap {_size(cap)})"
    )
    ctx.remark("applied", message, first, **data)
    return True


def _why_exposed(tasks: Sequence[Task], after: Timeline, limit: str) -> str:
    unlimited = Timeline(schedule(tasks, sys.maxsize))
    if unlimited.exposed < after.exposed * (1 - _NEGLIGIBLE):
        return f"overlap needs more than {limit}"
    return "there is too little independent work to hide behind"


def _held(timeline: Timeline) -> dict[tuple[Node, Node], Sequence[Node]]:
    """The generated kernels that some transfer relies on. The rest are Inductor's to place.

    A transfer does not rely on them if library kernels, which are all pinned, cover it.
    """
    order = timeline.order
    place = {task: index for index, task in enumerate(order)}
    seconds = (task.seconds if task.role == "library" else 0.0 for task in order)
    library = list(itertools.accumulate(seconds))
    ends = dict.fromkeys(timeline.communication, len(order) - 1)
    ends |= {task.start: place[task] for task in reversed(order) if task.start is not None}

    held: dict[tuple[Node, Node], Sequence[Node]] = {}
    until, device = 0, None
    for index, task in enumerate(order):
        if task.role == "start":
            lasts = timeline.communication[task].end - timeline.issued[task]
            if library[ends[task]] - library[index] < 2 * lasts:
                until, device = max(until, ends[task]), accelerators(task.nodes)
        has_generated_code = task.role == "generated" or len(task.nodes) > 1
        in_flight = index < until and accelerators(task.results) == device
        if has_generated_code and in_flight and task.results:
            held[task.nodes[0], task.nodes[-1]] = task.results
    return held


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"

"""Decides, before scheduling, which task is preferred and when each collective falls due."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fxgraft_overlap.tasks import Task


def preferred_order(tasks: Sequence[Task]) -> list[Task]:
    """The graph's order, with each collective ahead of enough unrelated work to hide it.

    In a tensor-parallel backward this puts a weight's gradient after the all-reduce of the input's.
    """
    order: list[Task] = []
    previous = 0
    for task in tasks:
        if task.role != "start":
            order.append(task)
            continue
        needed, stays, passed, hidden = set(task.needs), [], [], 0.0
        while len(order) > previous and hidden < task.seconds:
            earlier = order.pop()
            if earlier in needed:
                needed.update(earlier.needs)
                stays.append(earlier)
            else:
                hidden += earlier.seconds
                passed.append(earlier)
        order += [*reversed(stays), task, *reversed(passed)]
        previous = len(order)
    return order


def feeders(tasks: Sequence[Task]) -> set[Task]:
    """The light work on the graph's inputs alone, such as the cast of a shard.

    It moves up with the collective that it feeds.
    """
    found: set[Task] = set()
    for task in tasks:
        if task.role in ("free", "generated") and found.issuperset(task.needs):
            found.add(task)
    return found


def due_times(order: Sequence[Task], light: set[Task]) -> dict[Task, float]:
    """For each collective, how much compute may be done before it must start, to end in time."""
    begins: dict[Task, float] = {}
    possible: dict[Task, float] = {}
    elapsed = 0.0
    for task in order:
        begins[task] = elapsed
        elapsed += task.seconds if task.computes else 0.0
        if task.computes and task not in light:
            possible[task] = elapsed
        else:
            possible[task] = max((possible[need] for need in task.needs), default=0.0)

    needed: dict[Task, float] = {}
    due: dict[Task, float] = {}
    next_due = math.inf
    for task in reversed(order):
        if task.role == "start":
            users = [t for t in task.followers if t.role == "free" or t.start is task]
            # The link carries one transfer at a time, so this one must also clear the next.
            finish = min(next_due, min((needed[t] for t in users), default=elapsed))
            next_due = due[task] = max(possible[task], min(finish - task.seconds, begins[task]))
        if task.role in ("free", "wait"):
            needed[task] = min((needed[t] for t in task.followers), default=elapsed)
        else:
            needed[task] = begins[task]
    return due

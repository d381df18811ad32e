"""The order that stands for Inductor's own: gains and extra memory are measured against it.

The graph's order will not do. An inference graph arrives with every all-gather at its top, and
Inductor then reorders for memory, which a pinned graph would not let it do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fxgraft.graph import Allocation, closure
from fxgraft_overlap.memory import peak_bytes
from fxgraft_overlap.priorities import feeders
from fxgraft_overlap.tasks import Task


def baseline(tasks: Sequence[Task]) -> list[Task]:
    """Reorder ``tasks`` for memory alone, and number them in that order."""
    order = min(_Frugal(tasks).order, list(tasks), key=peak_bytes)
    for index, task in enumerate(order):
        task.index = index
    return order


class _Frugal:
    """Gathers an input only when it is needed, and runs what frees memory as soon as it can."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.order = [task for task in tasks if task.is_input]
        self._done = set(self.order)
        self._unmet = {task: sum(not need.is_input for need in task.needs) for task in tasks}
        self._users: dict[Allocation, dict[Task, None]] = defaultdict(dict)
        self._frees: dict[Task, int] = defaultdict(int)
        for task in tasks:
            for buffer in task.uses:
                if not buffer.is_input:
                    self._users[buffer][task] = None

        light = feeders(tasks)
        for task in tasks[:-1]:
            from_inputs = task.role == "start" and all(
                need in light or need.role == "start" for need in task.needs
            )
            if not (task.role in ("free", "wait") or task in light or from_inputs):
                self._demand(task)
        for task in tasks:
            self._demand(task)

    def _demand(self, last: Task) -> None:
        start = [] if last in self._done else [last]
        found = closure(start, lambda task: (need for need in task.needs if need not in self._done))
        for task in sorted(found, key=lambda task: task.index):
            pending = [task]
            while pending:
                if (task := pending.pop()) not in self._done:
                    pending += reversed([t for t in self._run(task) if self._is_free_to_run(t)])

    def _run(self, task: Task) -> list[Task]:
        """Returns the tasks that this may have made worth running at once."""
        self.order.append(task)
        self._done.add(task)
        affected: list[Task] = []
        for buffer in task.uses:
            users = self._users[buffer]
            users.pop(task, None)
            if len(users) == 1:
                affected += users
                self._frees[affected[-1]] += buffer.size
        for follower in task.followers:
            self._unmet[follower] -= 1
        return affected + task.followers

    def _is_free_to_run(self, task: Task) -> bool:
        if self._unmet[task] or task.role in ("start", "output"):
            return False
        frees = self._frees[task]
        return frees >= task.makes and (frees > 0 or not task.computes)

"""A list scheduler for one device and one link.

It runs kernels in the preferred order, and reaches further only to fill a stall. A collective
starts when it falls due, and a wait runs when something needs its result. Collectives keep the
order that they have in the graph whatever the costs say, so ranks agree with no need to talk.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from fxgraft_overlap.memory import Forecast, input_cases
from fxgraft_overlap.priorities import due_times, feeders, preferred_order
from fxgraft_overlap.tasks import Task

# Estimates are rough. While there is other work, a transfer gets this much more of its own time.
_MARGIN = 0.5


def schedule(tasks: Sequence[Task], extra_bytes: int) -> list[Task]:
    """Order ``tasks``, raising their peak memory by at most ``extra_bytes``."""
    return _Scheduler(tasks, extra_bytes).run()


@dataclass
class _Group:
    """A task, and what must run just before it."""

    tasks: list[Task]
    blocker: Task | None = None
    """A kernel that it needs and may not take along."""

    def __post_init__(self) -> None:
        self.makes = sum(task.makes for task in self.tasks)


class _Scheduler:
    def __init__(self, tasks: Sequence[Task], extra_bytes: int) -> None:
        self.tasks = tasks
        self.forecasts = [Forecast(tasks, extra_bytes, case) for case in input_cases(tasks)]
        preferred = preferred_order(tasks)
        self.rank = {task: rank for rank, task in enumerate(preferred)}
        self.light = feeders(tasks)
        self.due = due_times(preferred, self.light)

        self.order: list[Task] = []
        self.done: set[Task] = set()
        self.left = deque(tasks[:-1])
        self.kernels = deque(task for task in preferred if task.computes)
        self.starts = deque(task for task in tasks if task.role == "start")
        self.next_start: _Group | None = None
        self.latest_start: Task | None = None
        self.in_flight: dict[str, deque[Task]] = defaultdict(deque)

        self.clock = self.computed = self.link_free = 0.0
        self.finish: dict[Task, float] = {}
        # Waits and free tasks run on demand, so they count as met once they could run.
        self.unmet = {task: len(task.needs) for task in tasks}
        # When the transfers that a task needs should end, and the same with a margin.
        self.arrival: dict[Task, float] = dict.fromkeys(tasks, 0.0)
        self.safe_arrival: dict[Task, float] = dict.fromkeys(tasks, 0.0)
        self.ready: list[tuple[int, Task]] = []
        self.stalled: list[tuple[float, int, Task]] = []
        self._unlock([task for task in tasks if not task.needs])

    def run(self) -> list[Task]:
        for task in self.tasks:
            if task.is_input:
                self._run(task)
        while (first := self._first(self.left)) is not None:
            kernel = self._best_kernel()
            if self._try_start(kernel):
                continue
            group = self._group(kernel) if kernel is not None else None
            if group is None or not self._try(group):
                self._run(first)
        return [*self.order, self.tasks[-1]]

    def _first(self, queue: deque[Task]) -> Task | None:
        while queue and queue[0] in self.done:
            queue.popleft()
        return queue[0] if queue else None

    def _best_kernel(self) -> Task | None:
        """The most preferred kernel that can run now, or else the one that can run soonest."""
        stalled, ready = self.stalled, self.ready
        while stalled and (stalled[0][0] <= self.clock or stalled[0][2] in self.done):
            heapq.heappush(ready, heapq.heappop(stalled)[1:])
        while ready and ready[0][1] in self.done:
            heapq.heappop(ready)
        return ready[0][1] if ready else stalled[0][2] if stalled else None

    def _try_start(self, kernel: Task | None) -> bool:
        """Start the next collective, if it is better off before ``kernel`` than after it."""
        start = self._first(self.starts)
        if start is None or (kernel is not None and not self._is_wanted(start, kernel)):
            return False
        group = self.next_start
        if group is None or group.blocker in self.done:
            group = self.next_start = self._group(start)
        if group.blocker is not None:
            return False
        if kernel is not None and self.safe_arrival[start] > max(
            self.clock, self.safe_arrival[kernel]
        ):
            return False  # it needs another transfer's result, and the kernel can go first
        self._retire(start)
        return self._try(group)

    def _is_wanted(self, start: Task, kernel: Task) -> bool:
        first = self._first(self.kernels) or kernel
        if self.rank[start] < self.rank[first]:
            return True
        # One collective may always run ahead, which hides it even if the link is slower than told.
        if self.latest_start is None or self.latest_start.index < first.index:
            return True
        ends = max(self.clock, self.arrival[kernel]) + kernel.seconds
        return self.due[start] < self.computed + kernel.seconds and self.link_free < ends

    def _retire(self, start: Task) -> None:
        """Wait for finished collectives like this one, to free their inputs for it."""
        waits = self.in_flight[start.kind]
        while (wait := self._first(waits)) is not None:
            if wait.index > start.index or self.safe_arrival[wait] > self.clock:
                return
            self._try(self._group(waits.popleft()))

    def _group(self, last: Task) -> _Group:
        found, blockers = {last: None}, []
        stack = [last]
        while stack:
            for need in stack.pop().needs:
                if need in self.done or need in found:
                    continue
                if need.role in ("free", "wait") or need in self.light:
                    found[need] = None
                    stack.append(need)
                else:
                    blockers.append(need)
        blocker = max(blockers, key=self.rank.__getitem__, default=None)
        return _Group(sorted(found, key=lambda task: task.index), blocker)

    def _try(self, group: _Group) -> bool:
        size, index = group.makes, group.tasks[-1].index
        if size and not all(forecast.admits(size, index) for forecast in self.forecasts):
            return False
        for task in group.tasks:
            if task not in self.done:
                self._run(task)
        return True

    def _run(self, task: Task) -> None:
        self.order.append(task)
        self.done.add(task)
        for forecast in self.forecasts:
            forecast.run(task)
        if task.role == "wait" and task.start is not None:
            self.clock = max(self.clock, self.finish[task.start])
        elif task.role == "start":
            self.link_free = self.finish[task] = max(self.clock, self.link_free) + task.seconds
            self.latest_start, self.next_start = task, None
            self._unlock(self._meet(task))
        elif task.computes:
            self.clock += task.seconds
            self.computed += task.seconds
            self._unlock(self._meet(task))

    def _meet(self, task: Task) -> list[Task]:
        """Tell the task's followers that it is met, and return those that need nothing more."""
        unlocked = []
        for follower in task.followers:
            if task.role in ("free", "wait"):
                self.arrival[follower] = max(self.arrival[follower], self.arrival[task])
                self.safe_arrival[follower] = max(
                    self.safe_arrival[follower], self.safe_arrival[task]
                )
            self.unmet[follower] -= 1
            if not self.unmet[follower]:
                unlocked.append(follower)
        return unlocked

    def _unlock(self, tasks: list[Task]) -> None:
        while tasks:
            task = tasks.pop()
            if task.start is not None:
                finish = self.finish[task.start]
                self.arrival[task] = max(self.arrival[task], finish)
                self.safe_arrival[task] = max(
                    self.safe_arrival[task], finish + _MARGIN * task.start.seconds
                )
                self.in_flight[task.start.kind].append(task)
            if task.role in ("free", "wait"):
                tasks += self._meet(task)
            elif task.computes:
                heapq.heappush(self.stalled, (self.safe_arrival[task], self.rank[task], task))

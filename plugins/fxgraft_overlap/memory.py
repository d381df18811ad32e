"""Keeps a schedule under its memory limit, however the rest of it turns out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fxgraft.graph import Allocation, live_bytes
from fxgraft_overlap.tasks import Task


def peak_bytes(order: Sequence[Task], with_inputs: bool = False) -> int:
    """The most bytes that the graph's values hold at once if it runs in this order."""
    steps = ([b for b in task.uses if with_inputs or not b.is_input] for task in order)
    return max(live_bytes(steps), default=0)


def input_cases(tasks: Sequence[Task]) -> list[bool]:
    """The values of ``with_inputs`` to reckon with, since the caller may keep inputs alive."""
    return [False, True] if any(b.is_input for task in tasks for b in task.uses) else [False]


def extra_bytes(before: Sequence[Task], after: Sequence[Task]) -> int:
    return max(0, *(peak_bytes(after, c) - peak_bytes(before, c) for c in input_cases(before)))


class Forecast:
    """The memory in use if the tasks that are left run in their given order.

    A task may jump the queue only if this stays under the limit. So the first task that is left
    always fits, and the scheduler cannot paint itself into a corner. A segment tree holds, for
    each range of tasks, its net allocation and the highest point on the way.
    """

    def __init__(self, tasks: Sequence[Task], extra: int, with_inputs: bool) -> None:
        self._limit = peak_bytes(tasks, with_inputs) + extra
        self._done = [False] * len(tasks)
        self._leaves = leaves = 1 << len(tasks).bit_length()
        self._net, self._high = [0] * (2 * leaves), [0] * (2 * leaves)
        self._users: dict[Allocation, list[Task]] = defaultdict(list)
        for task in tasks:
            for buffer in task.uses:
                if with_inputs or not buffer.is_input:
                    self._users[buffer].append(task)
            self._net[leaves + task.index] = self._high[leaves + task.index] = task.makes
        for buffer, users in self._users.items():
            self._net[leaves + users[-1].index] -= buffer.size
        self._live = sum(buffer.size for buffer in self._users if buffer.is_input)
        for slot in range(leaves - 1, 0, -1):
            self._join(slot)

    def admits(self, size: int, index: int) -> bool:
        """Whether ``size`` bytes, none due after the task at ``index``, may be allocated now."""
        slot, high = self._leaves + index, 0
        while slot > 1:
            if slot & 1:
                high = max(self._high[slot - 1], self._net[slot - 1] + high)
            slot >>= 1
        return self._live + size + high <= self._limit

    def run(self, task: Task) -> None:
        self._done[task.index] = True
        self._live += task.makes
        self._set(task.index, 0, 0)
        for buffer in task.uses:
            users = self._users.get(buffer)
            if not users or users[-1] is not task:
                continue
            while users and self._done[users[-1].index]:
                users.pop()
            if users:
                heir = users[-1]
                self._set(
                    heir.index, self._net[self._leaves + heir.index] - buffer.size, heir.makes
                )
            else:
                self._live -= buffer.size

    def _set(self, index: int, net: int, high: int) -> None:
        slot = self._leaves + index
        if (self._net[slot], self._high[slot]) != (net, high):
            self._net[slot], self._high[slot] = net, high
            while slot := slot >> 1:
                self._join(slot)

    def _join(self, slot: int) -> None:
        left, right = 2 * slot, 2 * slot + 1
        self._net[slot] = self._net[left] + self._net[right]
        self._high[slot] = max(self._high[left], self._net[left] + self._high[right])

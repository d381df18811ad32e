"""Restates a graph as tasks for the scheduler: each kernel, collective and wait, with its costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch.fx import GraphModule, Node

from fxgraft.graph import (
    Allocation,
    aliased,
    awaited,
    collective_kind,
    is_view,
    launches_kernel,
    nbytes,
    ordering_edges,
    timeline,
)
from fxgraft.inductor.nodes import is_fusible
from fxgraft.regions import Region, contract, traffic
from fxgraft_overlap.costs import CostModel


@dataclass(eq=False)
class Task:
    index: int
    """Its place in the order that the scheduler starts from."""
    nodes: tuple[Node, ...]
    role: Literal["library", "generated", "start", "wait", "free", "output"] = "free"
    """A "free" task takes no time of its own: an input, a view, or work inlined into its user."""
    seconds: float = 0.0
    """On the device; for a start, on the link."""
    kind: str = ""
    start: Task | None = None
    """For a wait, the collective that it completes."""
    needs: list[Task] = field(default_factory=list)
    followers: list[Task] = field(default_factory=list)
    makes: int = 0
    """The bytes that it allocates."""
    uses: dict[Allocation, None] = field(default_factory=dict)
    """Those that it makes too. The last task to use a buffer frees it."""
    results: tuple[Node, ...] = ()
    """The values to force into memory if a generated kernel is to stay in its place."""

    @property
    def computes(self) -> bool:
        return self.role in ("library", "generated")

    @property
    def is_input(self) -> bool:
        return self.nodes[0].op == "placeholder"

    def __repr__(self) -> str:
        return f"<{self.role} {self.nodes[-1].name}>"


def make_tasks(
    gm: GraphModule, regions: Sequence[Region], costs: CostModel, *, owns_inputs: bool = False
) -> list[Task]:
    """The tasks in the graph's order, the output last.

    A backward graph ``owns_inputs``: the values saved for it may die at their last use.
    """
    edges = ordering_edges(gm)
    tasks = [Task(index, nodes) for index, nodes in enumerate(contract(gm, regions, edges))]
    task_of = {node: task for task in tasks for node in task.nodes}
    for task in tasks:
        earlier = (e for n in task.nodes for e in (*n.all_input_nodes, *edges.get(n, ())))
        task.needs = [t for t in dict.fromkeys(task_of[e] for e in earlier) if t is not task]
        for need in task.needs:
            need.followers.append(task)
        _classify_communication(task, task_of, costs)
    tasks[-1].role = "output"

    region_of = {region.nodes[0]: region for region in regions}
    fusible = {node for node in task_of if is_fusible(node)}
    inlinable = _inlinable(gm, fusible)
    never_stored: set[Node] = set()
    for task, transfer in zip(tasks, _nearby_transfers(tasks)):
        if task.role == "free" and any(map(launches_kernel, task.nodes)):
            region = next((region_of[n] for n in task.nodes if n in region_of), None)
            task.role = "generated" if fusible.issuperset(task.nodes) else "library"
            never_stored |= _cost_kernel(task, region, inlinable, transfer, costs)
    _add_allocations(tasks, task_of, never_stored, owns_inputs)
    return tasks


def _classify_communication(task: Task, task_of: Mapping[Node, Task], costs: CostModel) -> None:
    node = task.nodes[0]
    kind = collective_kind(node)
    if kind == "wait":
        start = awaited(node)
        task.role, task.start = "wait", task_of[start] if start else None
    elif kind:
        task.role, task.kind, task.seconds = "start", kind, costs.transfer_seconds(node)


def _nearby_transfers(tasks: Sequence[Task]) -> list[float]:
    """For each task, the time of the longer of the collectives on either side of it."""
    nearby = [0.0] * len(tasks)
    for sweep in (tasks, reversed(tasks)):
        latest = 0.0
        for task in sweep:
            latest = task.seconds if task.role == "start" else latest
            nearby[task.index] = max(nearby[task.index], latest)
    return nearby


def _inlinable(gm: GraphModule, fusible: set[Node]) -> set[Node]:
    """The values that Inductor need never store, since only generated code reads them."""
    found: set[Node] = set()

    def inlines(user: Node) -> bool:
        if is_view(user):
            return user in found
        # An op with no result, which marks or checks a value, needs it in memory.
        return user in fusible and user.meta.get("val") is not None

    for node in reversed(gm.graph.nodes):
        if node in fusible and all(map(inlines, node.users)):
            found.add(node)
    return found


def _cost_kernel(
    task: Task, region: Region | None, inlinable: set[Node], transfer: float, costs: CostModel
) -> set[Node]:
    """Set the task's time and results, and return its values that will take no memory."""
    read, written = traffic(task.nodes)
    size = read + written if region is None or region.bytes is None else region.bytes
    seconds = None if region is None else region.seconds
    task.seconds = float(costs.kernel_seconds(task.nodes, size) if seconds is None else seconds)

    inside = set(task.nodes)
    made: set[Node] = set()
    for node in task.nodes:
        base = aliased(node)
        if base in made or (base is None and launches_kernel(node)):
            made.add(node)
        elif base is None and not made.isdisjoint(node.all_input_nodes):
            made.add(node)  # one of several results
    leaving = [n for n in task.nodes if n in made and not inside.issuperset(n.users)]
    task.results = tuple(leaving)
    optional = {node for node in leaving if node in inlinable}
    if task.role == "library" or not optional:
        return set()
    # Storing a value that a later kernel would have inlined costs a write and a read. That must
    # move some work, and buy more than it costs.
    extra = sum(map(nbytes, optional))
    moves_work = extra < read or (extra == read and region is not None)
    if moves_work and costs.kernel_seconds(leaving, 2 * extra) < transfer:
        return set()
    task.results = tuple(node for node in leaving if node not in optional)
    if not task.results:
        task.role, task.seconds = "free", 0.0
    return optional if extra > read else set()


def _add_allocations(
    tasks: Sequence[Task], task_of: Mapping[Node, Task], inlined: set[Node], owns_inputs: bool
) -> None:
    """Of what generated code computes, only a value that leaves its task takes memory."""
    stored: set[Node | None] = set()
    for node in reversed([*task_of]):
        leaves = node not in inlined and any(task_of[u] is not task_of[node] for u in node.users)
        if leaves or node in stored:
            stored.update((node, aliased(node)))
    for found in timeline(list(task_of), stored=set(filter(None, stored))).allocations:
        if found.is_input and not owns_inputs:
            continue
        for user in found.users:
            task_of[user].uses[found] = None
        if not found.is_input:
            task_of[found.users[0]].makes += found.size

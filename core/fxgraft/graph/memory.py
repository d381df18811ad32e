"""Estimates the memory that a graph holds as it runs, from the lifetimes of its values.

The graph's inputs are not counted, nor is an op's scratch space unless ``meta["scratch_bytes"]``
gives it. ``fusion`` says which values Inductor stores.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fxgraft.graph.collectives import collective_kind
from fxgraft.graph.facts import is_call
from fxgraft.graph.fusion import UPDATES, Step, steps_of
from fxgraft.graph.sizes import guess_size


@dataclass(eq=False)
class Buffer:
    """One allocation."""

    size: int
    is_input: bool = False
    """Whether it exists before the first step. Any other is allocated by its first user."""


def live_bytes(steps: Iterable[Iterable[Buffer]]) -> list[int]:
    """The bytes held during each step, given the buffers that it uses or makes.

    A buffer is freed after its last use.
    """
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    changes = [0]
    for position, buffers in enumerate(steps):
        changes.append(0)
        for buffer in buffers:
            first.setdefault(buffer, 0 if buffer.is_input else position)
            last[buffer] = position
    for buffer, position in first.items():
        changes[position] += buffer.size
        changes[last[buffer] + 1] -= buffer.size
    return list(itertools.accumulate(changes))[:-1]


def peak_bytes(graph: Graph, *, fusion: bool = True) -> int:
    """The most bytes that the graph holds at once, if it runs in its present order."""
    return max(live_bytes(buffers_used(graph, fusion=fusion).values()), default=0)


def buffers_used(
    graph: Graph | Sequence[Node], *, fusion: bool = True, size: Callable[[Any], int] = guess_size
) -> dict[Node, list[Buffer]]:
    """For each node in order, the buffers that must be alive while it runs.

    Without ``fusion`` every result is stored, as in eager mode. ``size`` gives a symbolic size its
    value.
    """
    steps = steps_of(list(graph.nodes if isinstance(graph, Graph) else graph), fusion)
    # A step's value lives in these, by fake storage. Aliases are followed along the graph's edges
    # alone, because a copy of a node shares its original's fake storage and not its memory.
    held: dict[Step, dict[Buffer, int]] = {}
    read: dict[Step, dict[Buffer, int]] = {}
    for step in steps:
        own = step.storages
        read[step] = {buffer: key for source in step.inputs for buffer, key in held[source].items()}
        if step.is_fused or collective_kind(step.node) == "wait":
            held[step] = read[step]
            continue
        shared = {key for base in step.bases for key in base.storages}
        fresh = [key for key in own if key not in shared and is_call(step.node)]
        made = {Buffer(size(own[key])): key for key in fresh}
        kept = {buffer: key for buffer, key in read[step].items() if key in own}
        held[step] = (kept or read[step]) | made if step.bases else made

    reused = _reused_in_place(steps, held, read) if fusion else {}
    used: dict[Node, list[Buffer]] = {}
    for step in steps:
        buffers = used.setdefault(step.host, [])
        buffers += (reused.get(buffer, buffer) for buffer in read[step] | held[step])
        if isinstance(scratch := step.node.meta.get("scratch_bytes"), int):
            buffers.append(Buffer(scratch))
    return {node: list(dict.fromkeys(buffers)) for node, buffers in used.items()}


def _reused_in_place(
    steps: Sequence[Step], held: dict[Step, dict[Buffer, int]], read: dict[Step, dict[Buffer, int]]
) -> dict[Buffer, Buffer]:
    """A kernel writes over an operand of the same size that nothing needs later."""
    last = {buffer: step for step in steps for buffer in read[step]}
    shifted: dict[Step, set[Buffer]] = {}
    reused: dict[Buffer, Buffer] = {}
    for step in steps:
        moved = {buffer for source in step.inputs for buffer in shifted[source]}
        moved |= read[step].keys() if step.moves_elements else set()
        shifted[step] = moved if step.is_fused or step.bases else set()
        if (step.inlines or step.name in UPDATES) and not step.is_fused:
            for made in held[step]:
                spare = (b for b in read[step] if last[b] is step and b not in moved)
                if old := next((b for b in spare if b.size == made.size), None):
                    reused[made] = reused.get(old, old)
    return reused

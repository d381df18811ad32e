"""Estimates the memory that a graph holds as it runs, from the lifetimes of its values.

The graph's inputs are not counted. ``fusion`` says which values Inductor stores, and ``scratch``
what an op takes while it runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fxgraft.graph.collectives import collective_kind
from fxgraft.graph.facts import is_backward, is_call
from fxgraft.graph.fusion import UPDATES, Step, steps_of
from fxgraft.graph.scratch import is_relaid, scratch_bytes
from fxgraft.graph.sizes import guess_size
from fxgraft.graph.traversal import closure
from fxgraft.graph.values import is_tensor, unpacked, value

Held = dict[Step, dict["Buffer", int]]


@dataclass(eq=False)
class Buffer:
    """One allocation."""

    size: int
    is_input: bool = False
    """Whether it exists before the first step. Any other is allocated by its first user."""
    node: Node | None = None
    """The node whose value it holds."""
    is_scratch: bool = False


@dataclass(eq=False)
class Kernel:
    """One computation that reads or writes memory. The graph's output counts as one."""

    node: Node
    inlined: list[Node]
    """The views and the fused values that it computes on the way."""
    reads: list[Buffer]
    makes: list[Buffer]
    overwritable: list[Buffer]
    """The reads that it may write its result over, if nothing needs them later."""
    scratch: int
    is_generated: bool
    """Whether Inductor writes its code. Any other calls a library."""
    is_backward: bool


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
    graph: Graph | Sequence[Node],
    *,
    fusion: bool = True,
    size: Callable[[Any], int] = guess_size,
    inputs: Mapping[Node, Buffer] | None = None,
) -> dict[Node, list[Buffer]]:
    """For each node in order, the buffers that must be alive while it runs.

    Without ``fusion`` every result is stored, as in eager mode. ``size`` gives a symbolic size its
    value. ``inputs`` are those inputs of the graph that count, as a backward's saved tensors do.
    """
    steps = steps_of(list(graph.nodes if isinstance(graph, Graph) else graph), fusion)
    held, read = _holdings(steps, size, inputs or {})
    reused = _reused_in_place(steps, held, read) if fusion else {}
    used: dict[Node, list[Buffer]] = {}
    for step in steps:
        buffers = used.setdefault(step.host, [])
        buffers += (reused.get(buffer, buffer) for buffer in read[step] | held[step])
        if isinstance(scratch := step.node.meta.get("scratch_bytes"), int):
            buffers.append(Buffer(scratch, node=step.node, is_scratch=True))
    return {node: list(dict.fromkeys(buffers)) for node, buffers in used.items()}


def kernels_of(graph: Graph, *, size: Callable[[Any], int] = guess_size) -> list[Kernel]:
    """The graph's kernels in order, if it stores each value that saves memory by being stored.

    A pass gets that from Inductor if it calls ``materialize`` on the generated kernels' nodes, and
    lets no two kernels that a library call separates share an inlined node.
    ``meta["is_stored"]`` keeps a node from being inlined.
    """
    steps = steps_of(list(graph.nodes), fusion=True, frugal=True)
    relaid = filter(is_relaid, graph.find_nodes(op="placeholder"))
    copies = {
        node: Buffer(size(value(node).numel()) * value(node).element_size(), node=node)
        for node in relaid
    }
    held, read = _holdings(steps, size, copies)
    overwritable, late, kernels = _overwritable(steps, read), set[Step](), []
    for step in steps:
        node = step.node
        if step.host is not node or is_backward(node) or not late.isdisjoint(step.inputs):
            late.add(step)
        made = [buffer for buffer in held[step] if buffer not in read[step]]
        if _is_inlined(step, held, read) or not (is_call(node) or made or node.op == "output"):
            continue
        inlined = closure([step], lambda s: (i for i in s.inputs if _is_inlined(i, held, read)))
        results = {key: u for u in step.users if unpacked(u.node) for key in u.storages}
        for buffer in made:
            buffer.node = results.get(held[step][buffer], step).node
        kernels.append(
            Kernel(
                node,
                inlined=[other.node for other in inlined][1:],
                reads=list(read[step]),
                makes=made,
                overwritable=overwritable.get(step, []),
                scratch=scratch_bytes(node, size) + _stored_for_pooling(step, size),
                is_generated=step.is_generated or step.name in UPDATES,
                is_backward=step in late,
            )
        )
    return kernels


def _stored_for_pooling(step: Step, size: Callable[[Any], int]) -> int:
    """Windows overlap, so Inductor stores a pooled operand that it could have inlined."""
    if "pool" not in step.name or not step.is_generated or not step.inputs[0].is_fused:
        return 0
    operand = value(step.inputs[0].node)
    return 0 if "offsets_to" in step.name else size(operand.numel()) * operand.element_size()


def _is_inlined(step: Step, held: Held, read: Held) -> bool:
    if step.is_fused or (step.name.startswith("sym_") and not is_tensor(step.node)):
        return True
    is_view = bool(step.bases) and held[step].keys() <= read[step].keys()
    return is_view and step.name != "copy_"


def _holdings(
    steps: Sequence[Step], size: Callable[[Any], int], inputs: Mapping[Node, Buffer]
) -> tuple[Held, Held]:
    """The buffers that each step's value lives in, and those that it reads, by fake storage.

    Aliases are followed along the graph's edges alone, because a copy of a node shares its
    original's fake storage and not its memory.
    """
    held: Held = {}
    read: Held = {}
    for step in steps:
        own = step.storages
        read[step] = {buffer: key for source in step.inputs for buffer, key in held[source].items()}
        if step.is_fused or collective_kind(step.node) == "wait":
            held[step] = read[step]
            continue
        shared = {key for base in step.bases for key in base.storages}
        fresh = [key for key in own if key not in shared and is_call(step.node)]
        made = {Buffer(size(own[key]), node=step.node): key for key in fresh}
        if step.node in inputs:
            made = dict.fromkeys([inputs[step.node]], next(iter(own)))
        kept = {buffer: key for buffer, key in read[step].items() if key in own}
        held[step] = (kept or read[step]) | made if step.bases else made
    return held, read


def _overwritable(steps: Sequence[Step], read: Held) -> dict[Step, list[Buffer]]:
    """A kernel can write over an operand that it reads at the very position that it writes."""
    shifted: dict[Step, set[Buffer]] = {}
    found = {}
    for step in steps:
        moved = {buffer for source in step.inputs for buffer in shifted[source]}
        moved |= read[step].keys() if step.moves_elements else set()
        shifted[step] = moved if step.is_fused or step.bases else set()
        if (step.inlines or step.name in UPDATES) and not step.is_fused:
            found[step] = [buffer for buffer in read[step] if buffer not in moved]
    return found


def _reused_in_place(steps: Sequence[Step], held: Held, read: Held) -> dict[Buffer, Buffer]:
    """It does so if the operand has the same size, and nothing needs it later."""
    last = {buffer: step for step in steps for buffer in read[step]}
    reused: dict[Buffer, Buffer] = {}
    for step, operands in _overwritable(steps, read).items():
        for made in held[step]:
            if old := next((b for b in operands if last[b] is step and b.size == made.size), None):
                reused[made] = reused.get(old, old)
    return reused

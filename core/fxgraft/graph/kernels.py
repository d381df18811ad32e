"""Restates a graph as kernels, each with the buffers that it reads and makes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fxgraft.graph.aliasing import views_of, written
from fxgraft.graph.calls import parameters
from fxgraft.graph.collectives import collective_kind
from fxgraft.graph.effects import effect_of
from fxgraft.graph.facts import is_backward, is_call, is_pointwise
from fxgraft.graph.fusion import Stored, Value, values_of
from fxgraft.graph.sizes import guess_size
from fxgraft.graph.traits import Kind
from fxgraft.graph.traversal import closure
from fxgraft.graph.values import is_scalar, nbytes, unpacked
from fxgraft.inductor.internals.ops import OpOverload

Held = dict[Value, dict["Buffer", int]]
_GROWTH = 8


@dataclass(eq=False)
class Buffer:
    bytes: Any
    """A number, or a ``SymInt``."""
    node: Node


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
    is_generated: bool
    """Whether Inductor writes its code. Any other calls a library."""
    is_update: bool
    """Whether it scatters into an operand. Nothing that follows fuses with it."""
    is_backward: bool

    @property
    def is_remade(self) -> bool:
        """Whether a plan gives each reader a result of its own, as with an attention mask.

        Such a kernel makes much from little, so keeping its result would save next to no time.
        """
        nodes = [self.node, *self.inlined]
        if not (self.makes and is_pointwise(self.node)) or any(map(effect_of, nodes)):
            return False
        if any(map(_is_drawn_from_a_seed, nodes)):  # it reads little, but is slow
            return False
        inputs = {n for node in nodes for n in node.all_input_nodes if not is_call(n)}
        operands = sum(map(nbytes, inputs)) + sum(guess_size(b.bytes) for b in self.reads)
        if _GROWTH * operands > sum(guess_size(buffer.bytes) for buffer in self.makes):
            return False
        return not any(user.op == "output" for view in views_of(self.node) for user in view.users)


def _is_drawn_from_a_seed(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and "seed" in parameters(node.target).names


def kernels_of(
    nodes: Sequence[Node], stored: Stored, inputs: Mapping[Node, Buffer] | None = None
) -> list[Kernel]:
    """In order. ``inputs`` gives buffers to those inputs of the graph whose readers matter."""
    values = values_of(nodes, stored)
    held, read = _holdings(values, inputs or {})
    overwritable = {} if stored == "all" else _overwritable(values, read)
    late, kernels = set[Value](), []
    for item in values:
        node = item.node
        if item.host is not node or is_backward(node) or not late.isdisjoint(item.inputs):
            late.add(item)
        if _is_inlined(item, held, read) or not (is_call(node) or node.op == "output"):
            continue
        made = [buffer for buffer in held[item] if buffer not in read[item]]
        inlined = closure([item], lambda v: (i for i in v.inputs if _is_inlined(i, held, read)))
        results = {key: u for u in item.users if unpacked(u.node) for key in u.storages}
        for buffer in made:
            buffer.node = results.get(held[item][buffer], item).node
        kernels.append(
            Kernel(
                node,
                inlined=[other.node for other in inlined][1:],
                reads=list(read[item]),
                makes=made,
                overwritable=overwritable.get(item, []),
                is_generated=item.is_generated,
                is_update=item.kind is Kind.UPDATE,
                is_backward=item in late,
            )
        )
    return kernels


def _is_inlined(item: Value, held: Held, read: Held) -> bool:
    if item.is_fused or (is_call(item.node) and is_scalar(item.node) and not effect_of(item.node)):
        return True
    is_view = bool(item.bases) and held[item].keys() <= read[item].keys()
    return is_view and not (written(item.node) or collective_kind(item.node))


def _holdings(values: Sequence[Value], inputs: Mapping[Node, Buffer]) -> tuple[Held, Held]:
    """The buffers that each value lives in, and those that it reads, by fake storage.

    Aliases are followed along the graph's edges alone, because a copy of a node shares its
    original's fake storage and not its memory.
    """
    held: Held = {}
    read: Held = {}
    for item in values:
        own = item.storages
        read[item] = {buffer: key for source in item.inputs for buffer, key in held[source].items()}
        if item.is_fused:
            held[item] = read[item]
        elif collective_kind(item.node) == "wait":
            held[item] = dict(read[item])
            for start in closure(item.inputs, lambda v: v.inputs if unpacked(v.node) else ()):
                if collective_kind(start.node):  # it reads its operands until the wait
                    read[item] |= read[start]
        elif item.node in inputs:
            held[item] = dict.fromkeys([inputs[item.node]], next(iter(own), 0))
        else:
            shared = {key for base in item.bases for key in base.storages}
            fresh = [key for key in own if key not in shared and is_call(item.node)]
            made = {Buffer(own[key], item.node): key for key in fresh}
            kept = {buffer: key for buffer, key in read[item].items() if key in own}
            held[item] = (kept or read[item]) | made if item.bases else made
    return held, read


def _overwritable(values: Sequence[Value], read: Held) -> dict[Value, list[Buffer]]:
    """A kernel can write over an operand that it reads at the very position that it writes."""
    shifted: dict[Value, set[Buffer]] = {}
    found = {}
    for item in values:
        moved = {buffer for source in item.inputs for buffer in shifted[source]}
        moved |= read[item].keys() if item.moves_elements else set()
        shifted[item] = moved if item.is_fused or item.bases else set()
        if (item.inlines or item.kind is Kind.UPDATE) and not item.is_fused:
            found[item] = [buffer for buffer in read[item] if buffer not in moved]
    return found

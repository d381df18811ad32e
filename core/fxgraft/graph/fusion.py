"""Predicts which of a graph's values Inductor stores, and which it computes inside their readers.

A pointwise result that only feeds pointwise ops and reductions is fused away, so that its operands
live on instead. If the backward reads it too, the backward computes it again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph.aliasing import is_view
from fxgraft.graph.calls import arguments, bare_name
from fxgraft.graph.facts import is_backward, is_call, is_pointwise
from fxgraft.graph.sizes import guess_size
from fxgraft.graph.traversal import closure
from fxgraft.graph.values import is_tensor, numel, shape, tensors

_MOVES = {"gather", "constant_pad_nd", "slice_scatter", "select_scatter", "embedding", "index"}
_MOVES |= {"slice", "select", "expand", "split", "split_with_sizes", "unbind"}
"""These read an operand at another position than the one that they write."""
_INLINED = {"full", "full_like", "iota", "arange", "scalar_tensor", "inductor_random", *_MOVES}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "prod"}
_REDUCTIONS |= {"var", "var_mean", "prepare_softmax_online", "copy_"}
UPDATES = {"scatter", "scatter_add", "scatter_reduce", "index_put", "_unsafe_index_put"}
"""These store their first operand, and then write into it."""
_MOST_READS = 4
_SLOW_ON_A_CPU = {"exp", "log", "log1p", "log2", "log10", "sigmoid", "tanh"}


@dataclass(eq=False)
class Step:
    """One computation of a node's value."""

    node: Node
    host: Node
    """The node that it runs for: itself, or the first node of the backward that needs it again."""
    inputs: list[Step]
    storages: dict[int, Any]
    """The bytes of each fake storage of its results."""
    users: list[Step] = field(default_factory=list)
    is_fused: bool = False

    def __post_init__(self) -> None:
        node = self.node
        self.name = bare_name(node.target) if is_call(node) else ""
        self.bases = [s for s in self.inputs if not self.storages.keys().isdisjoint(s.storages)]
        if not self.bases and is_view(node) and is_tensor(node) and is_tensor(node.args[0]):
            # After an edit, its example value may still be a view of the node that was replaced.
            self.bases, self.storages = self.inputs[:1], self.inputs[0].storages
        self.inlines = not self.bases and (
            self.name in _INLINED or is_pointwise(node) or _is_one_hot(node)
        )
        self.moves_elements = self.name in _MOVES and not _is_prefix(node, self.name)
        for source in self.inputs:
            source.users.append(self)


def steps_of(nodes: Sequence[Node], fusion: bool) -> list[Step]:
    first: dict[Node, Step] = {}
    for node in nodes:
        first[node] = Step(node, node, [first[n] for n in node.all_input_nodes], _storages(node))
    if not fusion:
        return list(first.values())
    _fuse(list(first.values()))
    steps = _with_recomputation(first)
    _store_what_is_slow_to_repeat(steps)
    return steps


def _storages(node: Node) -> dict[int, Any]:
    plain = (t for t in tensors(node) if t.layout == torch.strided)
    found = (t.untyped_storage() for t in plain if not hasattr(t, "__tensor_flatten__"))
    return {storage._cdata: storage.nbytes() for storage in found}


def _is_one_hot(node: Node) -> bool:
    """Inductor turns a scatter of a number into a constant tensor into a comparison."""
    if node.target is not torch.ops.aten.scatter.value:
        return False
    return getattr(node.args[0], "target", None) is torch.ops.aten.full.default


def _is_prefix(node: Node, name: str) -> bool:
    """Whether a slice keeps the leading columns, or the leading rows of a single matrix."""
    if name not in ("slice", "slice_scatter"):
        return False
    named, sizes = arguments(node), [guess_size(size) for size in shape(node)]
    dim = named["dim"] % len(sizes)
    is_simple = dim == len(sizes) - 1 or math.prod(sizes[:dim]) == 1
    return is_simple and named["start"] in (None, 0) and named["step"] == 1


def _fuse(steps: Sequence[Step]) -> None:
    stored: set[Step] = set()
    for step in reversed(steps):
        step.is_fused = step.inlines and step not in stored
        if not (step.inlines or step.name in _REDUCTIONS) and (not step.bases or step in stored):
            stored.update(step.inputs)
    for step in steps:
        step.is_fused |= any(base.is_fused for base in step.bases)


def _with_recomputation(first: dict[Node, Step]) -> list[Step]:
    """Gives the backward steps of its own for the forward's values that are not stored."""
    position = {node: index for index, node in enumerate(first)}
    forward: dict[Node, Step] = {}
    backward: dict[Node, Step] = {}
    steps = []

    def is_missing(node: Node) -> bool:
        return node not in backward and first[node].is_fused

    for host in first:
        own, needed = forward, [host]
        if is_backward(host) or any(n not in forward for n in host.all_input_nodes):
            own = backward
            needed = [*closure([host], lambda node: filter(is_missing, node.all_input_nodes))]
        for node in sorted(needed, key=position.__getitem__):
            inputs = [own.get(source) or forward[source] for source in node.all_input_nodes]
            own[node] = Step(node, host, inputs, first[node].storages, [], first[node].is_fused)
            steps.append(own[node])
    return steps


def _store_what_is_slow_to_repeat(steps: Sequence[Step]) -> None:
    """A value with several readers is stored if it takes a slow op on a CPU, or many loads."""
    loads: dict[Step, set[Step]] = {}
    slow: set[Step] = set()
    for step in steps:
        if step.bases:
            step.is_fused = any(base.is_fused for base in step.bases)
        loads[step] = {step} if is_tensor(step.node) else set()
        if not step.is_fused:
            continue
        own = {load for source in step.inputs for load in loads[source]}
        on_cpu = any(tensor.device.type == "cpu" for tensor in tensors(step.node))
        is_slow = step.name in _SLOW_ON_A_CPU if on_cpu else len(own) > _MOST_READS
        is_slow |= any(s in slow and numel(s.node) >= numel(step.node) for s in step.inputs)
        if is_slow and not step.bases and len(_readers(step)) > 1:
            step.is_fused = False
        else:
            loads[step] = own
            slow.update([step] * is_slow)


def _readers(step: Step) -> list[Step]:
    views = closure([step], lambda base: (user for user in base.users if base in user.bases))
    return [user for view in views for user in view.users if user not in views]

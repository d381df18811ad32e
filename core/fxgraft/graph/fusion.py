"""Predicts which of a graph's values Inductor stores, and which it computes inside their readers.

A pointwise result that only feeds pointwise ops and reductions is fused away, so that its operands
live on instead. If the backward reads it too, the backward computes it again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph.aliasing import is_view
from fxgraft.graph.calls import arguments, bare_name
from fxgraft.graph.facts import is_backward, is_call, is_freed, is_pointwise
from fxgraft.graph.partition import is_pinned
from fxgraft.graph.sizes import guess_size, same_size
from fxgraft.graph.traversal import closure
from fxgraft.graph.values import is_tensor, nbytes, numel, shape, tensors, value

_MOVES = {"gather", "constant_pad_nd", "slice_scatter", "select_scatter", "embedding", "index"}
_MOVES |= {"slice", "select", "expand", "split", "split_with_sizes", "unbind"}
"""These read an operand at another position than the one that they write."""
_INLINED = {"full", "full_like", "iota", "arange", "scalar_tensor", "inductor_random", *_MOVES}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "prod"}
_REDUCTIONS |= {"var", "var_mean", "prepare_softmax_online", "copy_"}
_REDUCTIONS |= {"_low_memory_max_pool_with_offsets", "max_pool2d_with_indices_backward"}
_REDUCTIONS |= {"avg_pool2d", "avg_pool2d_backward", "_low_memory_max_pool_offsets_to_indices"}
UPDATES = {"scatter", "scatter_add", "scatter_reduce", "index_put", "_unsafe_index_put"}
"""These store their first operand, and then write into it."""
_DRAWS = {"rand", "randn", "randint"}
_LOOKUPS = {"index", "gather", "embedding"}
_BROADCAST = 8
_MOST_READS = 4
_WORTH_STORING = 1.5
_SLOW_ON_A_CPU = {"exp", "log", "log1p", "log2", "log10", "sigmoid", "tanh"}


class Step:
    """One computation of a node's value."""

    def __init__(self, node: Node, inputs: list[Step]) -> None:
        self.node = self.host = node
        """It runs for its host: itself, or the first node of the backward that needs it again."""
        self.inputs, self.users, self.is_fused = inputs, list[Step](), False
        self.storages = _storages(node)
        """The bytes of each fake storage of its results."""
        self.name = bare_name(node.target) if is_call(node) else ""
        self.bases = [s for s in inputs if not self.storages.keys().isdisjoint(s.storages)]
        if not self.bases and _keeps_memory(node, self.name):
            # After an edit, its example value may still be a view of the node that was replaced.
            self.bases, self.storages = inputs[:1], inputs[0].storages
        self.inlines = not self.bases and (
            self.name in _INLINED or is_pointwise(node) or _is_one_hot(node) or _is_compared(node)
        )
        self.is_generated = self.inlines or self.name in _REDUCTIONS
        self.moves_elements = self.name in _MOVES and not _is_prefix(node, self.name)
        self.moves_elements |= self.name == "clone" and not self.bases
        for source in inputs:
            source.users.append(self)

    def again(self, host: Node, inputs: list[Step]) -> Step:
        """The same computation on these copies of its inputs."""
        step = object.__new__(Step)
        vars(step).update(vars(self), host=host, inputs=inputs, users=[])
        step.bases = [new for new, old in zip(inputs, self.inputs) if old in self.bases]
        for source in inputs:
            source.users.append(step)
        return step


def steps_of(nodes: Sequence[Node], fusion: bool, frugal: bool = False) -> list[Step]:
    """``frugal`` stores what saves memory by being stored, and else no value for a later kernel."""
    first: dict[Node, Step] = {}
    for node in nodes:
        first[node] = Step(node, [first[n] for n in node.all_input_nodes])
    if not fusion:
        return list(first.values())
    _fuse(list(first.values()))
    if frugal:
        _store_broadcast_lookups(list(first.values()))
        _store_what_holds_more(list(first.values()))
    steps = _with_recomputation(first)
    _store_what_is_slow_to_repeat(steps, _read_apart(steps) if frugal else set())
    return steps


def _storages(node: Node) -> dict[int, Any]:
    plain = (t for t in tensors(node) if t.layout == torch.strided)
    found = (t.untyped_storage() for t in plain if not hasattr(t, "__tensor_flatten__"))
    return {storage._cdata: storage.nbytes() for storage in found}


def _keeps_memory(node: Node, name: str) -> bool:
    """A view does, and so does a copy that changes nothing, which Inductor removes."""
    if not (node.args and is_tensor(node) and is_tensor(node.args[0])):
        return False
    if name != "clone" or any(user.op == "output" for user in node.users):
        return is_view(node)
    return same_size(value(node).stride(), value(node.args[0]).stride())


def _is_compared(node: Node) -> bool:
    """Whether it draws numbers only to make a mask of them, as dropout does."""
    if bare_name(node.target) not in _DRAWS:
        return False
    from torch._inductor import config

    is_mask = all(getattr(value(user), "dtype", None) == torch.bool for user in node.users)
    return is_mask and not config.fallback_random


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
        is_mask = any(source.name in _DRAWS and source.inlines for source in step.inputs)
        is_stated = is_pinned(step.node) or step.node.meta.get("is_stored", False)
        step.is_fused = step.inlines and not (step in stored or is_mask or is_stated)
        if not step.is_generated and (not step.bases or step in stored):
            stored.update(step.inputs)
    for step in steps:
        step.is_fused |= any(base.is_fused for base in step.bases)


def _store_broadcast_lookups(steps: Sequence[Step]) -> None:
    """Fused into a far larger reader, such as a softmax, a lookup would run for each element."""
    for step in steps:
        if step.is_fused and step.name in _LOOKUPS:
            largest = max((numel(reader.node) for reader in _readers(step)), default=0)
            step.is_fused = largest < _BROADCAST * numel(step.node)


def _store_what_holds_more(steps: Sequence[Step]) -> None:
    """Fused into several readers, a residual stream would keep each of its terms alive."""
    holds: dict[Step, dict[Step, int]] = {}
    for step in steps:
        own = {key: size for source in step.inputs for key, size in holds[source].items()}
        if step.bases:
            step.is_fused = any(base.is_fused for base in step.bases)
        elif step.is_fused and len(own) and len(_readers(step)) > 1:
            step.is_fused = sum(own.values()) < _WORTH_STORING * nbytes(step.node)
        if not (step.is_fused or step.bases):
            own = {step: nbytes(step.node)} if is_freed(step.node) else {}
        holds[step] = own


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
            own[node] = first[node].again(host, inputs)
            steps.append(own[node])
    return steps


def _read_apart(steps: Sequence[Step]) -> set[Step]:
    """The fused values that are needed on both sides of a library call."""
    runs: dict[Step, set[int]] = {}
    run = 0
    for step in reversed(steps):
        if step.is_fused or step.bases:
            runs[step] = {number for user in step.users for number in runs[user]}
        else:
            run += not step.is_generated and bool(step.storages) and is_call(step.node)
            runs[step] = {run}
    return {step for step in steps if len(runs[step]) > 1}


def _store_what_is_slow_to_repeat(steps: Sequence[Step], never: set[Step]) -> None:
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
        if is_slow and not step.bases and step not in never and len(_readers(step)) > 1:
            step.is_fused = False
        else:
            loads[step] = own
            slow.update([step] * is_slow)


def _readers(step: Step) -> list[Step]:
    views = closure([step], lambda base: (user for user in base.users if base in user.bases))
    return [user for view in views for user in view.users if user not in views]

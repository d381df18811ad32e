"""Predicts which of a graph's values Inductor stores, and which it computes inside their readers.

A pointwise result that only feeds generated kernels is fused away, so that its operands live on
instead. If the backward reads it too, the backward computes it again.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch
from torch.fx import Node

from fxgraft.graph.aliasing import is_view
from fxgraft.graph.facts import is_backward, is_call, is_freed, is_pointwise
from fxgraft.graph.partition import is_pinned
from fxgraft.graph.sizes import same_size
from fxgraft.graph.traits import Kind, is_slow_on_a_cpu, kind_of, moves_elements
from fxgraft.graph.traversal import closure
from fxgraft.graph.values import is_tensor, nbytes, numel, tensors, value
from fxgraft.inductor.internals.storages import storage_id

Stored = Literal["all", "likely", "planned"] | Collection[Node]
"""Which values get memory: each one, as in eager mode; those that Inductor is likely to store;
those that a plan has it store, since that lowers the peak; or the given ones."""
STORED = "fxgraft_stored"
"""In ``meta``, keeps a node from being inlined."""
_BROADCAST = 8
_MOST_READS = 4
_WORTH_STORING = 1.5


class Value:
    """One computation of a node's value."""

    def __init__(self, node: Node, inputs: list[Value]) -> None:
        self.node = self.host = node
        """It runs for its host: itself, or the first node of the backward that needs it again."""
        self.inputs, self.users, self.is_fused = inputs, list[Value](), False
        self.storages = _storages(node)
        """The bytes of each fake storage of its results."""
        self.bases = [s for s in inputs if not self.storages.keys().isdisjoint(s.storages)]
        if not self.bases and _keeps_memory(node):
            # After an edit, its example value may still be a view of the node that was replaced.
            self.bases, self.storages = inputs[:1], inputs[0].storages
        self.kind = kind_of(node)
        self.inlines = not self.bases and self.kind in (Kind.INLINED, Kind.LOOKUP, Kind.MASK)
        self.is_generated = self.inlines or self.kind in (Kind.STORED, Kind.UPDATE)
        self.moves_elements = moves_elements(node) and not (self.bases and is_pointwise(node))
        for source in inputs:
            source.users.append(self)

    def again(self, host: Node, inputs: list[Value]) -> Value:
        """The same computation on these copies of its inputs."""
        copy = object.__new__(Value)
        vars(copy).update(vars(self), host=host, inputs=inputs, users=[])
        copy.bases = [new for new, old in zip(inputs, self.inputs) if old in self.bases]
        for source in inputs:
            source.users.append(copy)
        return copy


def values_of(nodes: Sequence[Node], stored: Stored) -> list[Value]:
    first: dict[Node, Value] = {}
    for node in nodes:
        first[node] = Value(node, [first[n] for n in node.all_input_nodes])
    values = list(first.values())
    if stored == "all":
        return values
    if not isinstance(stored, str):
        for item in values:
            is_fused = item.is_generated and not item.bases and item.node not in stored
            item.is_fused = is_fused or any(base.is_fused for base in item.bases)
        return values
    _fuse(values)
    if stored == "planned":
        _store_broadcast_lookups(values)
        _store_what_holds_more(values)
    values = _with_recomputation(first)
    _store_what_is_slow_to_repeat(values, _read_apart(values) if stored == "planned" else set())
    return values


def _storages(node: Node) -> dict[int, Any]:
    plain = (t for t in tensors(node) if t.layout == torch.strided)
    found = (t.untyped_storage() for t in plain if not hasattr(t, "__tensor_flatten__"))
    return {storage_id(storage): storage.nbytes() for storage in found}


def _keeps_memory(node: Node) -> bool:
    """A view does, and so does a copy that changes nothing, which Inductor removes."""
    if not (node.args and is_tensor(node) and is_tensor(node.args[0])):
        return False
    is_returned = any(user.op == "output" for user in node.users)
    if node.target is not torch.ops.aten.clone.default or is_returned:
        return is_view(node)
    return same_size(value(node).stride(), value(node.args[0]).stride())


def _fuse(values: Sequence[Value]) -> None:
    stored: set[Value] = set()
    for item in reversed(values):
        is_mask = any(source.kind is Kind.MASK for source in item.inputs)
        is_stated = is_pinned(item.node) or item.node.meta.get(STORED, False)
        item.is_fused = item.inlines and not (item in stored or is_mask or is_stated)
        if not item.is_generated and (not item.bases or item in stored):
            stored.update(item.inputs)
    for item in values:
        item.is_fused |= any(base.is_fused for base in item.bases)


def _store_broadcast_lookups(values: Sequence[Value]) -> None:
    """Fused into a far larger reader, such as a softmax, a lookup would run for each element."""
    for item in values:
        if item.is_fused and item.kind is Kind.LOOKUP:
            largest = max((numel(reader.node) for reader in _readers(item)), default=0)
            item.is_fused = largest < _BROADCAST * numel(item.node)


def _store_what_holds_more(values: Sequence[Value]) -> None:
    """Fused into its readers, a residual stream or a running sum would keep each term alive.

    A mask is quickly made again, and so is what it selects. So what their last reader takes anyway
    does not count against those.
    """
    place = {item: index for index, item in enumerate(values)}
    is_library = (not (v.is_generated or v.bases) and bool(v.storages) for v in values)
    calls = dict(zip(values, itertools.accumulate(is_library)))
    holds: dict[Value, dict[Value, int]] = {}

    def is_running_sum(item: Value, readers: Sequence[Value]) -> bool:
        is_sum = all(each.node.target is torch.ops.aten.add.Tensor for each in (item, *readers))
        return is_sum and any(calls[reader] > calls[item] for reader in readers)

    for item in values:
        own = {key: size for source in item.inputs for key, size in holds[source].items()}
        readers = _readers(item) if item.is_fused and own else []
        if item.bases:
            item.is_fused = any(base.is_fused for base in item.bases)
        elif len(readers) > 1 or is_running_sum(item, readers):
            operands = (x for each in (item, *item.inputs) for x in tensors(each.node))
            anyway: Collection[Value] = ()
            if any(x.dtype == torch.bool for x in operands):
                later = closure([item], lambda v: v.users if v.is_fused or v.bases else ())
                anyway = _read_by(max(later, key=place.__getitem__), without=item)
            kept = sum(size for source, size in own.items() if source not in anyway)
            item.is_fused = kept < _WORTH_STORING * nbytes(item.node)
        if not (item.is_fused or item.bases):
            own = {item: nbytes(item.node)} if is_freed(item.node) else {}
        holds[item] = own


def _read_by(kernel: Value, *, without: Value) -> Collection[Value]:
    def inputs(item: Value) -> list[Value]:
        is_inlined = item is kernel or item.is_fused or bool(item.bases)
        return item.inputs if is_inlined and item is not without else []

    return closure([kernel], inputs)


def _with_recomputation(first: dict[Node, Value]) -> list[Value]:
    """Gives the backward computations of its own for the forward's values that are not stored."""
    position = {node: index for index, node in enumerate(first)}
    forward: dict[Node, Value] = {}
    backward: dict[Node, Value] = {}
    values = []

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
            values.append(own[node])
    return values


def _read_apart(values: Sequence[Value]) -> set[Value]:
    """The fused values that are needed on both sides of a library call, or of a row of scatters."""
    runs: dict[Value, set[int]] = {}
    run, is_in_a_row = 0, False
    for item in reversed(values):
        if item.is_fused or item.bases:
            runs[item] = {number for user in item.users for number in runs[user]}
            continue
        is_update = item.kind is Kind.UPDATE
        if (is_update or not item.is_generated) and item.storages and is_call(item.node):
            run, is_in_a_row = run + (not (is_update and is_in_a_row)), is_update
        runs[item] = {run}
    return {item for item in values if len(runs[item]) > 1}


def _store_what_is_slow_to_repeat(values: Sequence[Value], never: set[Value]) -> None:
    """A value with several readers is stored if it takes a slow op on a CPU, or many loads."""
    loads: dict[Value, set[Value]] = {}
    slow: set[Value] = set()
    for item in values:
        if item.bases:
            item.is_fused = any(base.is_fused for base in item.bases)
        loads[item] = {item} if is_tensor(item.node) else set()
        if not item.is_fused:
            continue
        own = {load for source in item.inputs for load in loads[source]}
        on_cpu = any(tensor.device.type == "cpu" for tensor in tensors(item.node))
        is_slow = is_slow_on_a_cpu(item.node) if on_cpu else len(own) > _MOST_READS
        is_slow |= any(s in slow and numel(s.node) >= numel(item.node) for s in item.inputs)
        if is_slow and not item.bases and item not in never and len(_readers(item)) > 1:
            item.is_fused = False
        else:
            loads[item] = own
            slow.update([item] * is_slow)


def _readers(item: Value) -> list[Value]:
    views = closure([item], lambda base: (user for user in base.users if base in user.bases))
    return [user for view in views for user in view.users if user not in views]

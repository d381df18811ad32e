"""Estimates the memory that a graph holds as it runs, from the lifetimes of its values.

The graph's inputs are not counted, nor is an op's scratch space unless ``meta["scratch_bytes"]``
gives it. A pointwise result that only feeds pointwise ops and reductions is taken to be fused
away, so that its operands live on instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from fxgraft.graph.calls import bare_name
from fxgraft.graph.collectives import collective_kind
from fxgraft.graph.facts import is_call, is_pointwise
from fxgraft.graph.sizes import guess_size
from fxgraft.graph.values import tensors

# Beside the pointwise ops, Inductor generates these inside the kernel of their reader.
_INLINED = {"full", "full_like", "iota", "arange", "scatter", "gather", "inductor_random"}
_INLINED |= {"constant_pad_nd", "slice_scatter", "select_scatter"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "prod"}
_REDUCTIONS |= {"var", "var_mean", "prepare_softmax_online", "copy_"}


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


def buffers_used(graph: Graph, *, fusion: bool = True) -> dict[Node, list[Buffer]]:
    """For each node in order, the buffers that must be alive while it runs.

    Without ``fusion`` every result is stored, as in eager mode.
    """
    nodes = list(graph.nodes)
    sizes = {node: _storage_sizes(node) for node in nodes}
    fused = _fused_away(nodes, sizes) if fusion else set()
    # A node's value lives in these, by fake storage. Aliases are followed along the graph's edges
    # alone, because a copy of a node shares its original's fake storage and not its memory.
    held: dict[Node, dict[Buffer, int]] = {}
    used: dict[Node, list[Buffer]] = {}
    for node in nodes:
        inputs, own = node.all_input_nodes, sizes[node]
        read = {buffer: key for source in inputs for buffer, key in held[source].items()}
        bases = [source for source in inputs if not own.keys().isdisjoint(sizes[source])]
        if not fused.isdisjoint(bases):
            fused.add(node)  # a view of a value that is never stored
        if node in fused or collective_kind(node) == "wait":
            held[node] = read
        else:
            shared = {key for base in bases for key in sizes[base]}
            made = {Buffer(n): key for key, n in own.items() if key not in shared and is_call(node)}
            kept = {buffer: key for buffer, key in read.items() if key in own}
            held[node] = (kept or read) | made if bases else made
        used[node] = list(read | held[node])
        if isinstance(scratch := node.meta.get("scratch_bytes"), int):
            used[node].append(Buffer(scratch))
    return used


def _storage_sizes(node: Node) -> dict[int, int]:
    plain = (t for t in tensors(node) if t.layout == torch.strided)
    found = (t.untyped_storage() for t in plain if not hasattr(t, "__tensor_flatten__"))
    return {storage._cdata: guess_size(storage.nbytes()) for storage in found}


def _fused_away(nodes: Sequence[Node], sizes: dict[Node, dict[int, int]]) -> set[Node]:
    stored: set[Node] = set()
    fused = set()
    for node in reversed(nodes):
        inputs, name = node.all_input_nodes, bare_name(node.target) if is_call(node) else ""
        is_alias = any(not sizes[node].keys().isdisjoint(sizes[source]) for source in inputs)
        inlines = not is_alias and (name in _INLINED or is_pointwise(node))
        if inlines and node not in stored:
            fused.add(node)
        if not (inlines or name in _REDUCTIONS) and (not is_alias or node in stored):
            stored.update(inputs)
    return fused

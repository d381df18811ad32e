"""Finds the backward in a whole-step graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import is_call, reads_only_sizes, tensors, unpacked
from fxgraft_remat import places

Region = Sequence[Node]
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The second is how users of torch 2.11 mark a backward.
ANNOTATIONS = {"phase": "backward", "remat_pass_tag": "is_backward"}


def is_annotated(node: Node) -> bool:
    custom = node.meta.get("custom") or {}
    return any(custom.get(key) == value for key, value in ANNOTATIONS.items())


def _is_marked(node: Node) -> bool:
    return bool(node.meta.get("autograd_backward"))


def find(graph: Graph) -> list[Region]:
    """The unbroken runs of backward nodes: the annotated ones if any, else those of autograd."""
    # The tracer makes constants and size arithmetic on demand, so their marks mean nothing.
    calls = [node for node in graph.nodes if is_call(node) and not _is_arithmetic(node)]
    marks = is_annotated if any(map(is_annotated, calls)) else _is_marked
    inside: set[Node] = set()
    for node in calls:
        if marks(node) or unpacked(node) in inside:
            inside.add(node)
    return [list(run) for found, run in itertools.groupby(calls, inside.__contains__) if found]


def _is_arithmetic(node: Node) -> bool:
    if not isinstance(node.meta.get("val"), _SCALARS):
        return False
    return reads_only_sizes(node) or not any(map(tensors, node.all_input_nodes))


def passes(region: Region) -> Iterator[Region]:
    """Split a region where one call of autograd directly follows another.

    The two would otherwise share their copies, and keep those of every checkpoint alive at once.
    """
    starts = [index for index, node in enumerate(region) if index and _is_seed(node)]
    for start, end in itertools.pairwise([0, *starts, len(region)]):
        yield region[start:end]


def _is_seed(node: Node) -> bool:
    """Whether this is the gradient of 1 from which autograd starts."""
    ones = str(node.meta.get("original_aten")) == "aten.ones_like.default"
    return ones and is_from_autograd(node) and node.meta["val"].dim() == 0


def is_from_autograd(node: Node) -> bool:
    return _is_marked(node) and "seq_nr" in node.meta


def require_one(backward: Sequence[Region]) -> None:
    if len(backward) > 1:
        raise fxgraft.CompileError(
            f"remat: the graph has {len(backward)} disjoint backward regions, and remat.strict "
            "allows one. Annotate the real backward, and nothing else, by running it under "
            '`with torch.fx.traceback.annotate({"phase": "backward"}):`, or turn remat.strict '
            f"off to give each region its own recomputation.{places.in_model(backward[1][0])}"
        )

"""Merges equal nodes before planning, as torch's partitioner will do afterwards."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from torch.fx import Graph, Node

from fxgraft.graph import (
    aliased,
    closure,
    effect_of,
    is_backward,
    is_tensor,
    learns_a_size,
    nbytes,
    unpacked,
)
from fxgraft.inductor.internals.ops import OpOverload


def merge_duplicates(graph: Graph, nodes: Iterable[Node]) -> int:
    """Returns the number of merged nodes. The graph must be functional, as a joint graph is."""
    first: dict[Any, Node] = {}
    merged = []
    returned = _returned(graph)
    for node in nodes:
        is_op = isinstance(node.target, OpOverload) or unpacked(node)
        if not is_op or node in returned or _is_unique(node):
            continue
        # The text tells 1 from 1.0 and True, and names each input.
        twin = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if twin is not node:
            if is_backward(twin) and not is_backward(node):  # a loop of the forward may come late
                twin.meta.pop("autograd_backward", None)
                twin.meta["partitioner_tag"] = "is_forward"
            node.replace_all_uses_with(twin)
            merged.append(node)
    for node in merged:
        graph.erase_node(node)
    return len(merged)


def _returned(graph: Graph) -> Collection[Node]:
    """The nodes whose memory the caller gets, and may write to, as autograd does to a gradient.

    Two equal results must stay two tensors, also where the graph returns only views of them.
    """
    return closure(graph.output_node().all_input_nodes, _may_hold_result_of)


def _may_hold_result_of(node: Node) -> list[Node]:
    """The base of a view. Also an op's only operand, since Inductor drops a copy or a ``* 1``."""
    if (base := aliased(node) or unpacked(node)) is not None:
        return [base]
    operands = [source for source in node.all_input_nodes if is_tensor(source)]
    is_alike = len(operands) == 1 and is_tensor(node) and nbytes(operands[0]) == nbytes(node)
    return operands if is_alike else []


def _is_unique(node: Node) -> bool:
    is_blank = "empty" in str(node.target)
    return is_blank or learns_a_size(node) or bool(effect_of(node))

"""Rewrites the calls that a pass inserted after autograd into ops that Inductor can lower."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node

from fxgraft.graph.calls import is_lowering
from fxgraft.graph.editor import inherit_meta, inline
from fxgraft.graph.fakes import BadGraph, blank, call_node, fake_mode_of, faking
from fxgraft.graph.values import tensors_in
from fxgraft.inductor.draws import NEED_A_SEED


def decompose(nodes: Sequence[Node], stage: str) -> bool:
    """Decompose those of ``nodes`` that need it, and return whether there were any."""
    graph: Any = nodes[0].graph
    earlier = _unseeded(graph) - set(nodes)
    pending = [node for node in nodes if _needs_decomposing(node)]
    for node in pending:
        try:
            _decompose(node)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise BadGraph(f"{node.target} cannot be traced to ATen ops: {reason}", node) from error
    # Inductor gives random ops their seeds right after the joint stage, and lowers none without.
    if stage != "joint" and _unseeded(graph) - earlier:
        from torch._inductor.fx_passes.replace_random import replace_random_passes
        from torch._inductor.virtualized import V

        with V.set_fake_mode(fake_mode_of(node.meta.get("val") for node in graph.nodes)):
            return bool(replace_random_passes(graph.owning_module) or pending)
    return bool(pending)


def _unseeded(graph: Graph) -> set[Node]:
    return {node for op in NEED_A_SEED for node in graph.find_nodes(op="call_function", target=op)}


def _needs_decomposing(node: Node) -> bool:
    op = node.target
    if isinstance(op, HigherOrderOperator) or is_lowering(op):
        return False
    if not isinstance(op, OpOverload):
        if op is operator.getitem:
            return torch.is_tensor(node.all_input_nodes[0].meta.get("val"))
        return bool(tensors_in(node.meta.get("val")))
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.lowering import lowerings

    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return op not in lowerings and (is_composite or op in select_decomp_table())


def _decompose(node: Node) -> None:
    from fxgraft.inductor.lowering import trace_for_inductor

    graph = node.graph
    inputs = node.all_input_nodes
    values = [source.meta.get("val") for source in inputs]

    def call(*given: Any) -> Any:
        return call_node(node, dict(zip(inputs, given)).__getitem__)

    with faking(fake_mode_of([*values, node.meta.get("val")])), torch.no_grad():
        traced = trace_for_inductor(call, list(map(blank, values)))
    cursor = node.prev
    with graph.inserting_before(node):
        result = inline(graph, traced, inputs)
    while (cursor := cursor.next) is not node:
        inherit_meta(cursor, node)
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    else:
        for item in list(node.users):
            item.replace_all_uses_with(result[item.args[1]])
            graph.erase_node(item)
    graph.erase_node(node)

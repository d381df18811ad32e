"""Finds a head among a graph's outputs whose vocabulary is sharded over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

import fxgraft
from fxgraft import graph

Linear = Callable[..., torch.Tensor]
_AFTER = ("redistribute", "float", "contiguous")


def find_sharded_head(
    gm: GraphModule, ctx: fxgraft.Context, is_large: Callable[[Any, Any], bool], linear: Linear
) -> fxgraft.Outputs | None:
    """``is_large`` takes the hidden states and the logits, and ``linear`` multiplies lazily."""
    outputs: Sequence[Any] = gm.graph.output_node().args[0]  # type: ignore[assignment]
    for position, output in enumerate(outputs):
        if not _placements(output):
            continue
        chain = [output]
        while chain[0].op == "call_method" and chain[0].target in _AFTER:
            chain.insert(0, chain[0].args[0])
        product, *after = chain
        if product.target is not torch.nn.functional.linear or product.kwargs:
            continue
        if not is_large(graph.value(product.args[0]), graph.value(product)):
            continue
        if reason := _obstacle(chain, outputs):
            ctx.remark("declined", f"the logits are stored: {reason}", product)
            continue
        message = f"returns this rank's columns of the logits {list(graph.shape(product))} lazily"
        ctx.remark("applied", message, product)
        methods = [str(node.target) for node in after if node.target != "redistribute"]
        parts = [part for part in product.args if part is not None]
        return fxgraft.Outputs([position], parts, _builder(graph.mode_of(product), linear, methods))
    return None


def _placements(node: Any) -> tuple[Any, ...]:
    return getattr(graph.value(node), "placements", ())


def _obstacle(chain: Sequence[Node], outputs: Sequence[Any]) -> str | None:
    hidden, weight, *bias = map(_placements, chain[0].args)
    last = len(graph.shape(chain[0])) - 1
    if len(weight) != 1:
        return "their mesh has several dimensions"
    is_by_columns = weight[0].is_shard(0) and hidden[0].is_replicate()
    if not is_by_columns or any(placements not in ((), weight) for placements in bias):
        return "their head is not sharded by its columns alone"
    if not all(
        _placements(node)[0].is_shard(last) or _placements(node)[0].is_shard(-1) for node in chain
    ):
        return "they are gathered from the ranks. Give the head output_layouts=Shard(-1)"
    later = [node for node in chain[0].graph.nodes if node > chain[0] and graph.is_call(node)]
    if later != list(chain[1:]) or sum(output in chain for output in outputs) > 1:
        return "the graph does more after their matmul"
    return None


def _builder(mode: Any, linear: Linear, methods: Sequence[str]) -> Callable[..., list[Any]]:
    def build(hidden: Any, weight: Any, bias: Any = None) -> list[Any]:
        from fxgraft_lazy import sharded  # which imports torch.distributed.tensor

        with mode.entered():
            logits = sharded.start(linear, hidden, weight, bias)
            for method in methods:
                logits = getattr(logits, method)()
        return [logits]

    return build

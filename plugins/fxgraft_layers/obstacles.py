"""Says where a cut would cost more than it saves."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import torch
from torch.fx import Graph, GraphModule, Node

import fxgraft
from fxgraft.graph import closure, is_call, is_tensor, numel, shape, size_key, tensors
from fxgraft_layers.repeats import weights_of

_WIDE = 2


def of_graph(gm: GraphModule, ctx: fxgraft.Context) -> str | None:
    nodes = [n for body in gm.modules() if isinstance(body, GraphModule) for n in body.graph.nodes]
    if any(
        node.target in (torch.autograd.grad, torch.autograd.backward, "backward") for node in nodes
    ):
        return "it holds its own backward, whose recomputation spans the layers"
    if ctx.is_answered("detect_regions") and any(map(_may_communicate, nodes)):
        return "its collectives can then be moved across layers"
    if ctx.is_answered("memory_budget") and sum(map(_convolves_images, nodes)) > 1:
        return "each cut between convolutions would store an image in two layouts"
    return None


def _convolves_images(node: Node) -> bool:
    """Inductor computes these with the channels last, and a piece returns them as eager does."""
    is_convolution = is_call(node) and "conv" in getattr(node.target, "__name__", "")
    return is_convolution and any(
        t.dim() == 4 and size_key(t.stride(1)) != 1 for t in tensors(node)
    )


def _may_communicate(node: Node) -> bool:
    """Any op on a DTensor may."""
    is_distributed = any(hasattr(tensor, "device_mesh") for tensor in tensors(node))
    return is_distributed or (is_call(node) and "c10d" in str(node.target))


def splitting_a_loss(graph: Graph, cuts: Sequence[Node]) -> dict[Node, Node]:
    """The cuts between a wide product and the loss that it ends in, each with that product."""
    nodes = [*graph.nodes]
    place = {node: index for index, node in enumerate(nodes)}
    places = [place[cut] for cut in cuts]
    weighted = [node for node in nodes if weights_of(node)]
    feeds_a_weight = closure((n for node in weighted for n in node.all_input_nodes), _sources)
    found: dict[Node, Node] = {}
    for product in (node for node in weighted if node not in feeds_a_weight and _is_wide(node)):
        logits = closure([product], lambda node: (u for u in node.users if numel(u) >= numel(node)))
        last = max(place[user] for node in logits for user in (node, *node.users) if is_call(user))
        inside = cuts[
            bisect.bisect_right(places, place[product]) : bisect.bisect_right(places, last)
        ]
        found |= dict.fromkeys(inside, product)
    return found


def _sources(node: Node) -> list[Node]:
    return node.all_input_nodes


def _is_wide(product: Node) -> bool:
    operands = [source for source in product.all_input_nodes if is_call(source)]
    is_matrix = is_tensor(product) and len(shape(product)) > 1
    return is_matrix and numel(product) >= _WIDE * max(map(numel, operands), default=0)

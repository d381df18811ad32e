"""Turns a choice into tags that leave torch's partitioner no other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.answers import Offer
from fxgraft.graph import closure, is_backward, is_call, is_tangent, is_view, tensors, unpacked
from fxgraft.graph.fusion import STORED
from fxgraft.graph.memory import Choice, Model


@dataclass
class Tags:
    offers: list[Offer]
    """Those that tag the forward's nodes to be recomputed."""
    policies: dict[Node, CheckpointPolicy]
    """For the other nodes that the backward needs."""
    stored: set[Node]

    def put(self) -> None:
        for node, policy in self.policies.items():
            if node.meta.get("recompute") is None:
                node.meta["recompute"] = policy
        for node in self.stored:  # for the halves, which are modelled apart
            node.meta[STORED] = True


def tags_for(graph: Graph, model: Model, choice: Choice, offered: Mapping[Node, Offer]) -> Tags:
    """``offered`` has the offer to recompute each node that can be."""
    kept = {
        node
        for index, kernel in enumerate(model.kernels)
        if not kernel.is_backward and index not in choice.recomputed
        for node in (kernel.node, *(buffer.node for buffer in kernel.makes))
    }
    late = closure(filter(is_tangent, graph.find_nodes(op="placeholder")), lambda node: node.users)
    # The forward may store a slow op's result, and the backward yet inline that op.
    kept -= {n for k in model.kernels if k.is_backward for n in (k.node, *k.inlined)}
    kept |= {user for node in kept for user in node.users if unpacked(user)}
    calls = (node for node in graph.nodes if node.op != "output" and node not in kept)
    backward = dict.fromkeys(node for node in calls if node in late or is_backward(node))

    def is_repeated(node: Node) -> bool:
        return node in backward or (node not in kept and (node in offered or is_view(node)))

    needed = closure(backward, lambda node: node.all_input_nodes if is_repeated(node) else ())
    offers, policies = {}, {}
    for node in (node for node in needed if is_call(node) and tensors(node)):
        if node in backward:
            if late and node not in late:  # else it may move into the forward
                policies[node] = CheckpointPolicy.MUST_RECOMPUTE
        elif node in offered and node not in kept:
            offers[id(offered[node])] = offered[node]
        elif (offered or node in kept) and not is_view(node):
            policies[node] = CheckpointPolicy.MUST_SAVE
    inlined = {node for kernel in model.kernels for node in kernel.inlined}
    return Tags([*offers.values()], policies, {kernel.node for kernel in model.kernels} - inlined)

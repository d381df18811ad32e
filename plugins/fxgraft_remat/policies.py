"""Decides which nodes are recomputed: by their tags, then by plugins, then by what is sound."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph import (
    Effect,
    collective_kind,
    effect_of,
    is_call,
    learns_a_size,
    owners,
    tensors,
    unpacked,
    written,
)
from fxgraft_remat import rng
from fxgraft_remat.regions import Region

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_WRAPPED_MUTATIONS = ("auto_functionalized", "auto_functionalized_v2")


def is_tagged(node: Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTE


def decide(graph: Graph, backward: Sequence[Region], ctx: fxgraft.Context) -> set[Node]:
    """The forward nodes to recompute. Their tags are rewritten to say the same."""
    in_backward = {node for region in backward for node in region}
    forward = [node for node in graph.nodes if is_call(node) and node not in in_backward]
    mutations = _Mutations(graph, in_backward)
    tags = {node: node.meta.get("recompute") for node in forward}
    kept = mutations.sources | {node for node in forward if _ends_checkpoint(node)}

    recomputed: set[Node] = set()
    obstacles: dict[str, list[Node]] = {}
    for node in forward:
        policy = tags[node] or CheckpointPolicy.PREFER_SAVE
        # One result of an op, or the wait for a collective, goes the way of that op.
        source = node.all_input_nodes[0] if collective_kind(node) == "wait" else unpacked(node)
        if source is not None and source in tags and tags[node] in (None, tags[source]):
            policy = source.meta.get("recompute", policy)
        if node in kept:
            policy = CheckpointPolicy.MUST_SAVE
        answer = _ask(node, policy, ctx)
        policy = answer or policy
        if ctx.options.strict and (answer or tags[node]) in _RECOMPUTE:
            rng.forbid(node)
        if policy in _RECOMPUTE:
            if not tensors(node) or (source is not None and source not in recomputed):
                policy = CheckpointPolicy.MUST_SAVE
            elif reason := mutations.obstacle(node) or _obstacle(node):
                obstacles.setdefault(reason, []).append(node)
                policy = CheckpointPolicy.MUST_SAVE
            else:
                recomputed.add(node)
        if tags[node] is not None or policy is not CheckpointPolicy.PREFER_SAVE:
            node.meta["recompute"] = policy

    for reason, (first, *rest) in obstacles.items():
        others = f" (and {len(rest)} more)" if rest else ""
        ctx.remark(
            "declined", f"saved {first.name}{others} instead of recomputing: {reason}", first
        )
    return recomputed


def _ends_checkpoint(node: Node) -> bool:
    if not is_tagged(node):
        return False
    tagged_users = [user for user in node.users if is_tagged(user) and tensors(user)]
    if node.meta.get("has_backward_hook") and not tagged_users:
        return True  # the hook may provide what recomputing it needs, as FSDP's does
    mine = node.meta.get("ac_graph_id")
    return mine is not None and any(u.meta.get("ac_graph_id", mine) > mine for u in tagged_users)


def _ask(node: Node, policy: CheckpointPolicy, ctx: fxgraft.Context) -> CheckpointPolicy | None:
    answer = ctx.ask("checkpoint_policy", node=node, policy=policy)
    return None if answer is None or isinstance(answer.value, fxgraft.Refuse) else answer.value


def _obstacle(node: Node) -> str | None:
    """Why running ``node`` a second time would be wrong, whatever its inputs."""
    if written(node) or getattr(node.target, "__name__", "") in _WRAPPED_MUTATIONS:
        return "it works in place, and must run once"
    if effect_of(node) & (Effect.SIDE_EFFECT | Effect.UNKNOWN):
        return "it has a side effect, and must run once"
    if learns_a_size(node):
        return "its size depends on data"
    return rng.obstacle(node)


class _Mutations:
    """What the in-place ops of a graph mean for recomputation."""

    def __init__(self, graph: Graph, in_backward: set[Node]) -> None:
        self._index = {node: index for index, node in enumerate(graph.nodes)}
        self._owner = owners(graph.nodes)
        end = max(self._index[node] for node in in_backward)
        writes = [(node, self._owner[t]) for node in graph.nodes for t in written(node)]
        self._last_write = {
            buffer: self._index[node] for node, buffer in writes if self._index[node] <= end
        }
        by_backward = {
            buffer
            for node, buffer in writes
            if node in in_backward or node.meta.get("partitioner_tag") == "must_be_in_backward"
        }
        self.sources = {
            source
            for node, buffer in writes
            if buffer in by_backward
            for source in node.all_input_nodes
            if is_tagged(source)
        }
        """The tagged values that are written into a buffer which the backward mutates."""

    def obstacle(self, node: Node) -> str | None:
        if not self._last_write:
            return None
        if self._changes_after(node, node):
            return "it is changed in place afterwards"
        if any(self._changes_after(source, node) for source in node.all_input_nodes):
            return "one of its inputs is changed in place afterwards"
        return None

    def _changes_after(self, value: Node, node: Node) -> bool:
        return self._last_write.get(self._owner[value], -1) > self._index[node]

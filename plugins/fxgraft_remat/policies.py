"""Decides which nodes are recomputed: by their tags, then by plugins, then by what is sound."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph import collective_kind, is_backward, is_call, tensors, unpacked
from fxgraft.inductor.partitioner import will_recompute
from fxgraft_remat import regions, rng
from fxgraft_remat.keep_draws import Repeater
from fxgraft_remat.obstacles import Obstacles, report
from fxgraft_remat.regions import Region

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_ANSWER = "remat_answer"


def is_tagged(node: Node) -> bool:
    return node.meta.get("recompute") in _RECOMPUTE


def is_chosen(node: Node) -> bool:
    """Whether a plugin's answer has it recomputed."""
    return node.meta.get(_ANSWER) in _RECOMPUTE and is_tagged(node)


def halves(graph: Graph, phase: str) -> tuple[list[Node], set[Node]]:
    """The calls of the forward in order, and those of the backward."""
    if phase == "joint":
        backward = set(filter(is_backward, graph.nodes))
    else:
        backward = {node for region in regions.find(graph) for node in region}
    return [node for node in graph.nodes if is_call(node) and node not in backward], backward


def consult(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    """Put the plugins' answers into the tags, where a budget and the partitioner will see them."""
    is_planned = ctx.phase == "joint" or ctx.is_planned
    if not is_planned and any(map(is_tagged, gm.graph.nodes)):
        return False  # ``decide`` will ask
    forward, backward = halves(gm.graph, ctx.phase)
    answers: dict[Node, CheckpointPolicy | None] = {}
    for node in forward if backward else ():
        policy, source = node.meta.get("recompute"), _leader(node)
        inherited = (
            answers.get(source) if source and policy == source.meta.get("recompute") else None
        )
        if is_tagged(node) and not will_recompute(node):
            policy = CheckpointPolicy.MUST_SAVE
        answers[node] = _ask(node, inherited or policy or CheckpointPolicy.PREFER_SAVE, ctx)
        answers[node] = answers[node] or inherited
    if not any(answers.values()):
        return False

    unsound, repeater, count = Obstacles(gm.graph, backward), Repeater(gm), 0
    obstacles: dict[str, list[Node]] = {}
    for node, answer in answers.items():
        node.meta[_ANSWER] = answer
        if answer is None:
            continue
        node.meta["recompute"] = answer
        if ctx.phase != "joint" or answer not in _RECOMPUTE:
            continue  # ``decide`` checks the tags of a whole-step graph
        if not tensors(node) or ((source := _leader(node)) and not is_tagged(source)):
            del node.meta["recompute"]
        elif reason := unsound.of(node):
            obstacles.setdefault(reason, []).append(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        else:
            repeater.tag(node)
            count += 1
    report(obstacles, ctx)
    if ctx.phase == "joint":
        saved = sum(answer is not None for answer in answers.values()) - count
        message = f"checkpoint_policy has {count} nodes recomputed, and {saved} saved"
        ctx.remark("applied", message, recomputed=count, saved=saved)
    return False


def _leader(node: Node) -> Node | None:
    """One result of an op, or the wait for a collective, goes the way of that op."""
    return node.all_input_nodes[0] if collective_kind(node) == "wait" else unpacked(node)


def decide(graph: Graph, backward: Sequence[Region], ctx: fxgraft.Context) -> set[Node]:
    """The forward nodes to recompute. Their tags are rewritten to say the same."""
    in_backward = {node for region in backward for node in region}
    forward = [node for node in graph.nodes if is_call(node) and node not in in_backward]
    unsound = Obstacles(graph, in_backward)
    tags = {node: node.meta.get("recompute") for node in forward}
    kept = {n for n in filter(is_tagged, forward) if n in unsound.sources or not will_recompute(n)}

    recomputed: set[Node] = set()
    obstacles: dict[str, list[Node]] = {}
    for node in forward:
        policy = tags[node] or CheckpointPolicy.PREFER_SAVE
        source = _leader(node)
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
            elif reason := unsound.of(node):
                obstacles.setdefault(reason, []).append(node)
                policy = CheckpointPolicy.MUST_SAVE
            else:
                recomputed.add(node)
        if tags[node] is not None or policy is not CheckpointPolicy.PREFER_SAVE:
            node.meta["recompute"] = policy

    report(obstacles, ctx)
    return recomputed


def _ask(node: Node, policy: CheckpointPolicy, ctx: fxgraft.Context) -> CheckpointPolicy | None:
    if _ANSWER in node.meta:
        return node.meta[_ANSWER]
    answer = ctx.ask("checkpoint_policy", node=node, policy=policy)
    return None if answer is None or isinstance(answer.value, fxgraft.Refuse) else answer.value

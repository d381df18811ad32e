"""Checks the graph that a pass left: it lints, and it takes and returns what it did before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node, map_arg

from fxgraft.graph.fakes import BadGraph, interchangeable, recompute
from fxgraft.graph.snapshot import Snapshot
from fxgraft.graph.values import summary
from fxgraft.inductor.internals import pytree
from fxgraft.inductor.internals.ops import OperatorBase


def check(before: Snapshot, admit: Callable[[list[Node], list[Node]], bool]) -> None:
    """Raise BadGraph if the edited graph cannot stand in for the old one.

    On success every node has fresh metadata, so a pass need not write any. ``admit`` is shown the
    new calls, then the calls of ops that the graph did not have, and returns
    whether it replaced any.
    """
    for child in before.children:
        if child.changed() and child.gm in before.gm.children():
            check(child, admit)
    graph = before.gm.graph
    try:
        graph.lint()
    except Exception as error:
        raise BadGraph(f"the graph fails lint: {error}") from error
    nodes = list(graph.nodes)
    if not nodes or [node for node in nodes if node.op == "output"] != nodes[-1:]:
        raise BadGraph("the graph does not end in its one output node")

    old_inputs = [state for state in before.nodes.values() if state.op == "placeholder"]
    inputs = [node for node in nodes if node.op == "placeholder"]
    if [node.target for node in inputs] != [state.target for state in old_inputs]:
        raise BadGraph("the graph's inputs changed")
    for node, state in zip(inputs, old_inputs):
        if "val" in state.meta:
            node.meta["val"] = state.meta["val"]

    trusted = {node: state.meta["val"] for node, state in before.nodes.items() if _known(state)}
    edited = before.edited()
    recompute(before.gm, trusted, set(edited))
    known = {state.target for state in before.nodes.values()}
    calls = [node for node in edited if node.op.startswith("call")]
    new_calls = [node for node in calls if node not in before.nodes]
    if admit(new_calls, [node for node in calls if _is_foreign(node, known)]):
        recompute(before.gm, trusted, set(before.edited()))

    old_output = next(state for state in reversed(before.nodes.values()) if state.op == "output")
    old = pytree.tree_leaves(map_arg(old_output.args, lambda n: trusted.get(n, _UNKNOWN)))
    new = pytree.tree_leaves(nodes[-1].args)
    if len(old) != len(new):
        raise BadGraph(f"the number of outputs changed from {len(old)} to {len(new)}")
    if isinstance(old_output.args[0], Node) != isinstance(nodes[-1].args[0], Node):
        raise BadGraph("the output changed between a single value and a sequence")
    for index, (was, output) in enumerate(zip(old, new)):
        node = output if isinstance(output, Node) else None
        now = output if node is None else node.meta.get("val", _UNKNOWN)
        if was is not _UNKNOWN and not interchangeable(was, now):
            raise BadGraph(f"output {index} changed from {summary(was)} to {summary(now)}", node)
    nodes[-1].meta = old_output.meta | nodes[-1].meta


_UNKNOWN = object()


def _is_foreign(node: Node, known: set[Any]) -> bool:
    """Whether torch has yet to see this op. Python's operators work on sizes and tensors alike."""
    return node.target not in known or not isinstance(node.target, OperatorBase)


def _known(state: Any) -> bool:
    return "val" in state.meta

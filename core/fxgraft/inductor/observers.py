"""Keeps the observers that plugins insert: calls of custom ops whose results nothing reads.

Autograd, the partitioner and Inductor each drop such a call as dead code. So it is wrapped in an op
of ours that is known to have a side effect. Marking the plugin's own op would reach other compiles.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fxgraft.graph import BadGraph, Effect, decode, effect_of, encode, is_backward, is_tensor
from fxgraft.graph.effects import is_custom_op
from fxgraft.graph.fakes import VERBATIM, blank, call_node, fake_mode_of, faking
from fxgraft.inductor.recording import record

_library = torch.library.Library("fxgraft", "FRAGMENT")
_library.define("observe(str call, Tensor[] tensors, SymInt[] sizes) -> ()")


def _observe(call: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
    readers: Any = {"tensor": tensors.__getitem__, "size": sizes.__getitem__}
    op, args, kwargs = decode(_parsed(call), readers)
    op(*args, **kwargs)


_parsed = functools.cache(json.loads)
_library.impl("observe", _observe, "CompositeExplicitAutograd")
_library.impl("observe", lambda call, tensors, sizes: None, "Meta")
_library.impl("observe", torch.library.fallthrough_kernel, "Autograd")
OBSERVE = torch.fx.node.has_side_effect(torch.ops.fxgraft.observe.default)


def is_observer(node: Node) -> bool:
    """Whether ``node`` calls a plugin's custom op only for what that does on the side."""
    op: Any = node.target
    if node.users or not is_custom_op(op) or op.namespace.startswith("fxgraft"):
        return False
    return not op._schema.is_mutable and not effect_of(node) & Effect.COMMUNICATES


def keep_observers(new: Iterable[Node]) -> bool:
    """Wrap the observers among these new calls, and return whether there were any."""
    unused = [node for node in new if node.op == "call_function" and not node.users]
    for node in unused:
        if callable(node.target) and not hasattr(node.target, "namespace"):
            _resolve(node)
    observers = list(filter(is_observer, unused))
    for node in observers:
        _wrap(node)
    return bool(observers)


def _resolve(node: Node) -> None:
    """A pass may name an op by any function that calls it. Plain Python would never run."""
    if VERBATIM in node.meta or not any(map(is_tensor, node.all_input_nodes)):
        return
    values = {source: source.meta.get("val") for source in node.all_input_nodes}
    with faking(fake_mode_of(values.values())):
        values = {source: blank(value) for source, value in values.items()}
        recording = record(lambda: call_node(node, values.__getitem__))
    calls, sources = recording.calls, {id(value): source for source, value in values.items()}
    if len(calls) == 1 and is_custom_op(calls[0].op):
        given = (tuple(calls[0].args), dict(calls[0].kwargs))
        node.target = calls[0].op
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            given, lambda value: sources.get(id(value), value)
        )
    elif recording.result is None and not any(_has_effect(call.op) for call in calls):
        name = getattr(node.target, "__name__", node.target)
        raise BadGraph(
            f"{name} is a Python function, so it would run only while the graph is traced. "
            "Define an observer with torch.library.custom_op",
            node,
        )


def _has_effect(op: Any) -> bool:
    return op._schema.is_mutable or not (op._schema.returns or is_custom_op(op))


def _wrap(node: Node) -> None:
    found: dict[str, list[Node]] = {"tensor": [], "size": []}

    def operand(item: Any) -> Any:
        if not isinstance(item, Node):
            return None
        kind = "tensor" if is_tensor(item) else "size"
        found[kind].append(item)
        return {kind: len(found[kind]) - 1}

    call = json.dumps(encode([node.target, list(node.args), dict(node.kwargs)], operand))
    if not found["tensor"]:  # Inductor misplaces the frees around an op that has no device
        nearest = (n for n in reversed(node.graph.nodes) if n < node and is_tensor(n))
        found["tensor"] += itertools.islice(nearest, 1)
    node.target, node.args, node.kwargs = OBSERVE, (call, *found.values()), {}
    node.meta["val"] = None
    for key in ("example_value", "tensor_meta"):
        node.meta.pop(key, None)


def assign_to_phases(joint: Graph) -> None:
    """Or the partitioner runs an observer in both halves, if its inputs are saved."""
    for node in joint.find_nodes(op="call_function", target=OBSERVE):
        is_late = any(map(is_backward, (node, *node.all_input_nodes)))
        node.meta["partitioner_tag"] = "must_be_in_backward" if is_late else "must_be_in_forward"

"""Changes the form in which a value of the forward waits for the backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.node import has_side_effect
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.graph.aliasing import is_view
from fxgraft.graph.editor import Editor
from fxgraft.graph.facts import is_backward, is_call, is_pointwise
from fxgraft.graph.partition import activation_budget, is_pinned
from fxgraft.graph.traversal import closure
from fxgraft.graph.values import nodes_in
from fxgraft.inductor.internals.lowerings import lower_as_clone

PACKED = "fxgraft_packed"
"""In ``meta``, says that a value is saved in place of another, and is not to be packed again."""
_PLACE = ("stack_trace", "nn_module_stack")


def save_as(
    node: Node, pack: Callable[[Editor, Node], Any], unpack: Callable[[Editor, Any], Node]
) -> None:
    """Keep ``pack(editor, node)`` for the backward, which reads ``unpack(editor, packed)``.

    ``pack`` gives a node, or a tuple of them. The forward goes on reading ``node``. Views and
    pointwise results of it that the backward reads are computed again from the unpacked value.
    """

    def derived_from(source: Node) -> list[Node]:
        users = (user for user in source.users if not (is_backward(user) or is_pinned(user)))
        return [user for user in users if is_view(user) or is_pointwise(user)]

    derived = closure([node], derived_from)
    readers = sorted({user for source in derived for user in source.users if is_backward(user)})
    if not readers:
        return
    editor = Editor(node.graph)
    with editor.before(node.next, like=node):
        packed = pack(editor, node)
    packed = map_arg(packed, keep)
    for part in nodes_in(packed):
        part.meta[PACKED] = True
    with editor.before(readers[0]):
        whole = unpack(editor, packed)
        copies = {node: editor.laid_out_like(whole, node)}
        needed = closure(readers, lambda n: (s for s in n.all_input_nodes if s in derived))
        for source in sorted(needed.keys() & derived.keys() - {node}):
            args, kwargs = map_arg((source.args, source.kwargs), lambda n: copies.get(n, n))
            copies[source] = editor.call(source.target, *args, **kwargs)
    for reader in readers:
        for source in filter(copies.__contains__, reader.all_input_nodes):
            reader.replace_input_with(source, copies[source])


def keep(node: Node) -> Node:
    """In a joint graph: the copy of ``node`` that the forward makes. All who ask share one."""
    op = keep_op()
    for user in node.users:
        if user.target is op:
            return user
    lower_as_clone(op)
    graph, editor = node.graph, Editor(node.graph)
    with editor.before(node.next if is_call(node) else next(filter(is_call, graph.nodes)), node):
        kept = editor.call(op, node)
    kept.meta.pop("autograd_backward", None)
    reader = next(iter(node.users)).meta  # an input comes from no line and no module
    kept.meta |= {key: reader[key] for key in _PLACE if key in reader and not is_call(node)}
    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # At a share of 0 the partitioner saves only inputs, and fails on a node that it cannot repeat.
    is_shared = activation_budget(graph) > 0
    kept.meta["partitioner_tag"] = "must_be_in_forward" if is_shared else "is_forward"
    return kept


@functools.cache
def keep_op() -> Any:
    torch.library.define(
        "fxgraft::keep", "(Tensor tensor) -> Tensor", tags=torch.Tag.flexible_layout
    )
    torch.library.impl("fxgraft::keep", "default", torch.clone)
    # The partitioner would put off a pure op that only the backward needs, whatever its tags say.
    return has_side_effect(torch.ops.fxgraft.keep.default)

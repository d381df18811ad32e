"""Changes the form in which a value of the forward waits for the backward."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.graph.aliasing import is_view
from fxgraft.graph.editor import Editor
from fxgraft.graph.facts import is_backward, is_pointwise
from fxgraft.graph.partition import is_pinned
from fxgraft.graph.traversal import closure
from fxgraft.graph.values import value

Conversion = Callable[[Editor, Node], Node]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def save_as(node: Node, pack: Conversion, unpack: Conversion) -> None:
    """Keep ``pack(editor, node)`` for the backward, which reads ``unpack(editor, packed)``.

    The forward goes on reading ``node``. Views and pointwise results of it that the backward reads
    are computed again from the unpacked value.
    """

    def derived_from(source: Node) -> list[Node]:
        users = (user for user in source.users if not (is_backward(user) or is_pinned(user)))
        return [user for user in users if is_view(user) or is_pointwise(user)]

    derived = closure([node], derived_from)
    readers = sorted({user for source in derived for user in source.users if is_backward(user)})
    if not readers:
        return
    editor, view = Editor(node.graph), torch.ops.aten.view.dtype
    with editor.before(node.next, like=node):
        packed = pack(editor, node)
        packed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    with editor.before(readers[0]):
        # Inductor would merge a cast and its inverse into nothing, but not across these views.
        dtype = value(packed).dtype
        opaque = editor.call(view, editor.call(view, packed, _INTEGERS[dtype.itemsize]), dtype)
        # When it drops the views later on, it gives their metadata to ``packed``.
        opaque.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        copies = {node: editor.laid_out_like(unpack(editor, opaque), node)}
        needed = closure(readers, lambda n: (s for s in n.all_input_nodes if s in derived))
        for source in sorted(needed.keys() & derived.keys() - {node}):
            args, kwargs = map_arg((source.args, source.kwargs), lambda n: copies.get(n, n))
            copies[source] = editor.call(source.target, *args, **kwargs)
    for reader in readers:
        for source in filter(copies.__contains__, reader.all_input_nodes):
            reader.replace_input_with(source, copies[source])

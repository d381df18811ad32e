"""Which of a traced forward's values share memory, and which writes need not be writes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from fxgraft.graph import (
    Editor,
    aliased,
    arguments,
    closure,
    is_call,
    is_tensor,
    packet,
    same_size,
    shape,
    value,
    written,
)
from fxgraft.graph.values import tensors_in

aten = torch.ops.aten
BASE = "fxgraft_base"
"""In the ``meta`` of a call with no schema, the operand whose memory it returns."""
WHOLE = "fxgraft_whole"
"""In ``meta``, says that some call needs this very tensor, to write it or for its gradient."""
_IN_PLACE = ("index_add_", "index_put_", "scatter_add_", "masked_fill_")
_SPLITS = (aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)


def base_of(node: Node) -> Node | None:
    """The value whose memory this one shares. An unsafe split hides that in its schema."""
    source = next(iter(node.all_input_nodes), None)
    if node.target is operator.getitem and source is not None and BASE not in node.meta:
        return source if base_of(source) else None
    if isinstance(op := node.target, OpOverload) and op.overloadpacket in _SPLITS:
        return source
    return node.meta.get(BASE) or aliased(node)


def root_of(node: Node) -> Node:
    while base := base_of(node):
        node = base
    return node


def make_out_of_place(node: Node) -> None:
    """If nothing reads the old memory afterwards, but through this node or a slice's base."""
    twin = _twin(node)
    if twin is None and packet(node) not in (aten.copy_, aten.fill_):
        return
    views = [*closure(node.all_input_nodes[:1], lambda view: filter(None, [base_of(view)]))]
    siblings = {  # the other results of a split lie elsewhere in that memory
        user for split in views if packet(split) in _SPLITS for user in split.users
    } - set(views)

    def older_views(base: Node) -> Iterator[Node]:
        return (u for u in base.users if base_of(u) is base and u < node and u not in siblings)

    aliases = closure(views, older_views)
    if not is_call(views[-1]) or any(WHOLE in alias.meta for alias in aliases):
        return
    read = {a for a in aliases if any(user > node and user not in siblings for user in a.users)}
    slices = [*itertools.takewhile(_is_slice, views)]
    if twin and not read:
        node.target = twin
    elif read <= {views[len(slices)]} and not siblings and _is_spent(node):
        _assign(node, twin, slices, views[len(slices)])


def _twin(node: Node) -> OpOverload | None:
    """The op that returns what this one writes."""
    name = op._opname if isinstance(op := node.target, OpOverload) else ""
    twin = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name else None  # type: ignore[union-attr]
    if twin is None or not name.endswith("_") or torch.Tag.nondeterministic_seeded in twin.tags:
        return None
    if torch.Tag.pointwise not in twin.tags and name not in _IN_PLACE:
        return None
    operands = tensors_in([*map(value, node.all_input_nodes)])
    is_alike = all(x.dtype == value(node).dtype for x in operands if x.is_floating_point())
    return twin if is_alike else None


def _is_slice(node: Node) -> bool:
    return node.target is aten.slice.Tensor or (
        node.target is aten.select.int and isinstance(node.args[2], int)
    )


def _is_spent(node: Node) -> bool:
    """Whether this written view goes unused, or is at once copied back, as by ``x[i] += y``."""
    later = node.next
    while base_of(later) and not written(later) and later not in node.users:
        later = later.next
    is_copied = packet(later) is aten.copy_ and later.args[0] is not node
    return node.users.keys() <= ({later} if is_copied else set())


def _assign(node: Node, twin: OpOverload | None, slices: Sequence[Node], base: Node) -> None:
    """``base[:, :k] = new`` becomes a new value, which the later readers of ``base`` take."""
    editor, target = Editor(node.graph), node.all_input_nodes[0]
    readers = [user for user in base.users if user > node]
    with editor.before(node):
        if twin:
            new = editor.call(twin, *node.args, **node.kwargs)
        elif not is_tensor(source := node.args[1]):
            new = editor.call(aten.full_like.default, target, source)
        else:
            new = editor.call(
                aten._to_copy.default,
                source,
                dtype=value(target).dtype,
                device=value(target).device,
            )
            if not same_size(shape(new), shape(target)):
                new = editor.call(
                    aten.add.Tensor, editor.call(aten.zeros_like.default, target), new
                )
        assigned = new
        for view in slices:
            whole, dim, *bounds = arguments(view).values()
            if view.target is aten.select.int:
                new = editor.call(aten.unsqueeze.default, new, dim)
                bounds = [bounds[0], bounds[0] + 1 or None]
            new = _scattered(editor, whole, new, dim % len(shape(whole)), *bounds)
    editor.replace(node, assigned)
    for reader in readers:
        reader.replace_input_with(base, new)


def _scattered(editor: Editor, whole: Node, part: Node, *place: Any) -> Node:
    """Autograd has no formula for a complex one."""
    if not value(whole).is_complex():
        return editor.call(aten.slice_scatter.default, whole, part, *place)
    whole, part = (editor.call(aten.view_as_real.default, x) for x in (whole, part))
    return editor.call(aten.view_as_complex.default, _scattered(editor, whole, part, *place))

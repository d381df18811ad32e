"""Has Inductor store what the plan stores, and fuse only the kernels that are neighbours in it."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from fxgraft.graph import (
    Editor,
    Effect,
    aliased,
    closure,
    effect_of,
    is_call,
    is_pointwise,
    is_tensor,
    is_view,
    shape,
    unpacked,
)
from fxgraft.graph.kernels import Buffer, Kernel, kernels_of
from fxgraft.inductor import fences
from fxgraft.planner.ordering import compute_again

aten = torch.ops.aten


def pin(gm: GraphModule, phase: str) -> None:
    """With a fence before each library call, nothing is hoisted."""
    graph = gm.graph
    is_relaid = any("convolution" in str(node.target) for node in graph.nodes)
    starts: list[Node] = []
    earlier: set[Node] = set()
    present: set[Node] = set()
    copies: dict[Node, Node] = {}
    made_here: set[Buffer] = set()
    for kernel in kernels_of(list(graph.nodes), "planned"):
        node, after = kernel.node, kernel.node.next
        if kernel.is_generated:
            # Inductor might store what kernels on both sides of a fence inline.
            compute_again(node, kernel.inlined, earlier, copies)
            present.update(n for n in kernel.inlined if is_tensor(n) and not is_view(n))
            if node.target is aten.cat.default:
                _copy_parts(kernel, {b.node for b in kernel.reads if b not in made_here}, is_relaid)
            _store(kernel, is_relaid)
            made_here.update(kernel.makes)
            if not kernel.is_update:
                continue
            starts.append(after)  # nothing would fuse with it anyway
        elif is_call(node) and kernel.makes and not effect_of(node) & Effect.COMMUNICATES:
            starts.append(node)
        else:
            continue
        earlier |= present
        present, copies, made_here = set(), {}, set()
    fences.insert_fences(graph, starts, free_early=True)
    graph.eliminate_dead_code()


def _copy_parts(kernel: Kernel, earlier: set[Node], is_relaid: bool) -> None:
    """Inductor would compute a part in its place, and so allocate all of the result that early."""
    join, editor = kernel.node, Editor(kernel.node.graph)
    for part in (part for part in join.all_input_nodes if not earlier.isdisjoint(_bases(part))):
        # It would lay the result out as the parts are, which near a convolution have channels last.
        is_image = is_relaid and len(shape(part)) == 4
        layout = torch.channels_last if is_image else torch.contiguous_format
        with editor.before(join):
            join.replace_input_with(
                part, editor.call(aten.clone.default, part, memory_format=layout)
            )


def _bases(node: Node) -> Collection[Node]:
    return closure([node], lambda view: filter(None, [aliased(view)]))


def _store(kernel: Kernel, is_relaid: bool) -> None:
    node = kernel.node
    if kernel.makes and is_tensor(node):
        fences.materialize(_as_viewed(node) if is_relaid else node)
    for result in filter(unpacked, [*node.users]):  # a small window would be unrolled and inlined
        node.append(result)
        fences.materialize(result)


def _as_viewed(node: Node) -> Node:
    """Near a convolution Inductor stores the channels last, and each reader of a reshape copies it.

    So a pointwise value is computed straight into its new shape.
    """
    stored = node
    while len(node.users) == 1 and (view := next(iter(node.users))).target in (
        aten.view.default,
        aten.reshape.default,
    ):
        if view.all_input_nodes != [node]:
            break
        node.append(view)
        node = view
    if node is stored or not is_pointwise(stored):
        return node
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(aten.clone.default, (node,))
    node.replace_all_uses_with(copy, lambda user: user is not copy, propagate_meta=True)
    return copy

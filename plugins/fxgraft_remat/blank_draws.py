"""Cuts a draw loose from an input of which it reads only the layout.

A replay needs the op's inputs. Given an empty tensor in their place, it keeps no activation alive.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.graph import arguments, evaluate

aten = torch.ops.aten
# These draw the same numbers whatever their first argument holds, given its layout.
_READ_LAYOUT_ONLY = (
    aten.native_dropout.default,
    aten.bernoulli.p,
    aten.rand_like.default,
    aten.randn_like.default,
)


def draw_on_blank(node: Node) -> None:
    """Any other kind of draw stays as it is."""
    if node.target not in _READ_LAYOUT_ONLY or len(node.all_input_nodes) != 1:
        return
    (x,) = node.all_input_nodes

    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        new = node.graph.call_function(target, args, kwargs)
        new.meta = {k: v for k, v in node.meta.items() if k != "eager_input_vals"}
        evaluate(new)
        return new

    def layout(query: Any, numbers: Iterable[Any]) -> list[Any]:
        return [n if isinstance(n, int) else call(query, x, dim) for dim, n in enumerate(numbers)]

    value = x.meta["val"]
    with node.graph.inserting_before(node):
        shape = layout(aten.sym_size.int, value.shape)
        strides = layout(aten.sym_stride.int, value.stride())
        blank = call(
            aten.empty_strided.default, shape, strides, dtype=value.dtype, device=value.device
        )
    blank.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.replace_input_with(x, blank)
    if node.target is aten.native_dropout.default:
        p = arguments(node)["p"]
        for result in [user for user in node.users if user.args[1] == 0]:
            with node.graph.inserting_before(result):
                kept = call(aten.mul.Tensor, x, call(operator.getitem, node, 1))
            result.target, result.args = aten.mul.Tensor, (kept, 0.0 if p == 1 else 1 / (1 - p))


def is_blank(node: Node) -> bool:
    return node.target is aten.empty_strided.default

"""A Python float that changes from call to call (pytorch/pytorch#185382 and #197889).

Dynamo passes such a float in as a tensor. Where an op cannot take one, its present value is written
into the graph, but only after AOTAutograd has made its cache key. The next value then finds that
entry. Inductor's own cache is keyed on the later graph, and stays on.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import closure, size_hint

_NUMBERS = (torch.SymFloat, torch.SymInt, torch.SymBool)
_TAKE_TENSORS = (operator.add, operator.sub, operator.mul, operator.truediv)
_TAKE_TENSORS += (operator.iadd, operator.isub, operator.imul, operator.itruediv)  # type: ignore[assignment]
_ON_NUMBERS = (*_TAKE_TENSORS, operator.neg, operator.pow)


def settings(captured: Graph, ctx: fxgraft.Context) -> dict[str, Any]:
    items = captured.find_nodes(op="call_method", target="item")
    floats = [node for node in items if _is_known_float(_example(node))]
    numbers = closure(floats, lambda node: filter(_is_number, node.users))
    for user in (user for node in numbers for user in node.users):
        if user.target not in (_ON_NUMBERS if user in numbers else _TAKE_TENSORS):
            message = "a float that changes is no tensor here, so AOTAutograd's cache is not used"
            ctx.remark("applied", message, user)
            return {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    return {}


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_known_float(number: Any) -> bool:
    """One that is read from a tensor's data has no value yet, so none can be written in."""
    return isinstance(number, torch.SymFloat) and size_hint(number) is not None


def _is_number(node: Node) -> bool:
    return isinstance(_example(node), _NUMBERS)

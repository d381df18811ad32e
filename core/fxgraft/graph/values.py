"""What a node evaluates to, read from the fake tensors in its ``meta["val"]``."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxgraft.graph.sizes import SYMBOLIC, guess_size


def value(argument: Any) -> Any:
    """The example value of a node. Any other argument is its own value."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def is_tensor(argument: Any) -> bool:
    return isinstance(value(argument), torch.Tensor)


def is_scalar(node: Node) -> bool:
    """Whether the node's value is a size or another number on the host."""
    return isinstance(node.meta.get("val"), (int, float, *SYMBOLIC))


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def tensors(node: Node) -> list[torch.Tensor]:
    """The example tensors among the node's results."""
    return tensors_in(node.meta.get("val"))


def numel(node: Node) -> int:
    """The number of elements in all of the node's results, by ``guess_size``."""
    return sum(map(_count, tensors(node)))


def nbytes(node: Node) -> int:
    """The bytes that the node's results would take if each were dense, by ``guess_size``."""
    return sum(_count(tensor) * tensor.element_size() for tensor in tensors(node))


def _count(tensor: torch.Tensor) -> int:
    count = tensor.numel()
    return count if type(count) is int else math.prod(map(guess_size, tensor.shape))


def unpacked(node: Node) -> Node | None:
    """The op with several results, if ``node`` is the ``getitem`` that picks one of them."""
    source = node.args[0] if node.target is operator.getitem else None
    return source if isinstance(source, Node) and not is_tensor(source) else None


def leaves(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return found


def tensors_in(nested: Any) -> list[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        return [nested]
    return [leaf for leaf in leaves(nested) if isinstance(leaf, torch.Tensor)]


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """The tensor, or the plain ones inside it."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for item in inner if torch.is_tensor(item) for part in plain_parts(item)]


def nodes_in(nested: Any) -> list[Node]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Node)]


def summary(result: Any) -> str:
    """A value's kind, for a message: ``float32[2, 3]``."""
    if isinstance(result, torch.Tensor):
        device = "" if result.device.type == "cpu" else f" on {result.device}"
        return f"{str(result.dtype).removeprefix('torch.')}{list(result.shape)}{device}"
    if isinstance(result, (list, tuple)):
        return f"[{', '.join(map(summary, result))}]"
    return repr(result)

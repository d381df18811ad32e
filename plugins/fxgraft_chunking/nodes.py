"""Questions about a node of a joint graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from fxgraft.inductor.ops import fma
from fxgraft.inductor.sizes import size_hint

aten, prims = torch.ops.aten, torch.ops.prims

MATMULS = (aten.mm, aten.addmm, aten.bmm)
RESHAPES = (aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze)
CASTS = (prims.convert_element_type, aten._to_copy)
FMA = fma.overloadpacket


def packet(node: Any) -> Any:
    """The node's op without its overload; None for anything but a call."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), torch.Tensor)


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(value(node).shape)


def tensors(node: Node) -> list[torch.Tensor]:
    return [v for v in pytree.tree_leaves(value(node)) if isinstance(v, torch.Tensor)]


def hint(size: Any) -> int:
    """A size for estimates. One that depends on data counts as 2: not 1, and not large."""
    known = size_hint(size)
    return 2 if known is None else known


def count(sizes: Iterable[Any]) -> int:
    return math.prod(hint(size) for size in sizes)


def elements(node: Node) -> int:
    return max((count(t.shape) for t in tensors(node)), default=0)


def arguments(node: Node) -> dict[str, Any]:
    """The node's arguments by their names in the op's schema, defaults included."""
    specs = node.target._schema.arguments  # type: ignore[union-attr]
    named = {spec.name: spec.default_value for spec in specs if spec.has_default_value()}
    return named | dict(zip((spec.name for spec in specs), node.args)) | dict(node.kwargs)


def tags(node: Node) -> Iterable[torch.Tag]:
    return getattr(node.target, "tags", ())


def is_pointwise(node: Node) -> bool:
    untagged = (*CASTS, aten.alias, aten.detach, aten.clone, FMA, aten.copy)
    return torch.Tag.pointwise in tags(node) or packet(node) in untagged


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or packet(node) is aten._unsafe_view


def has_effect(node: Node) -> bool:
    """Whether the node's place in the order matters: a mutation, a draw or a collective."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    return (
        torch.Tag.nondeterministic_seeded in tags(node)
        or "c10d" in getattr(node.target, "namespace", "")
        or (node.is_impure() and is_tensor(node))
        or packet(node) is torch.ops.higher_order.with_effects
    )


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def is_backward(node: Node) -> bool:
    custom = node.meta.get("custom") or {}
    return bool(
        node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
        or node.meta.get("autograd_backward")
        or custom.get("phase") == "backward"
        or custom.get("remat_pass_tag") == "is_backward"
    )


def closure(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """``start`` and all that ``step`` leads to, as an ordered set."""
    found = dict.fromkeys(start)
    pending = list(found)
    while pending:
        for node in step(pending.pop()):
            if node not in found:
                found[node] = None
                pending.append(node)
    return found


def views_of(node: Node) -> dict[Node, None]:
    """``node`` and its views."""
    return closure([node], lambda base: filter(is_view, base.users))


def updates(graph: Graph) -> list[Node]:
    """The nodes that write new values into the graph's inputs."""
    return graph.find_nodes(op="call_function", target=aten.copy_.default)

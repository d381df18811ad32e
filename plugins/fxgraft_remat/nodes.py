"""What a node is: its effects, the buffer that it shares, and its size."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from fxgraft.inductor.sizes import size_hint

aten = torch.ops.aten
_SHAPE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_PRODUCTS = (
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten._scaled_mm,
    aten.convolution_backward,
)
_POINT_TO_POINT = ("isend", "irecv", "batch_p2p_ops")
# A stand-in for a size that depends on data. Sizes only steer choices that are all sound.
_UNKNOWN_SIZE = 1024


def is_call(node: Node) -> bool:
    return node.op.startswith("call")


def schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults filled in."""
    declared = schema(node).arguments if schema(node) else []
    defaults = {a.name: a.default_value for a in declared if a.has_default_value()}
    return defaults | {a.name: value for a, value in zip(declared, node.args)} | node.kwargs


def tensors(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def size(node: Node) -> int:
    """The bytes of the node's results, at the shapes that it was traced with."""
    return sum(math.prod(map(_hint, t.shape)) * t.element_size() for t in tensors(node))


def _hint(length: Any) -> int:
    hint = size_hint(length)
    return _UNKNOWN_SIZE if hint is None else hint


def unpacked(node: Node) -> Node | None:
    """The op with several results, if ``node`` picks one of them."""
    source = node.args[0] if node.target is operator.getitem else None
    if isinstance(source, Node) and not isinstance(source.meta.get("val"), torch.Tensor):
        return source
    return None


def reads_shape_only(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", node.target) in _SHAPE_QUERIES


def is_view(node: Node) -> bool:
    node = unpacked(node) or node
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def is_pointwise(node: Node) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    casts = (torch.ops.prims.convert_element_type.default, aten._to_copy.default, aten.copy.default)
    return (tagged or node.target in casts) and not is_random(node) and not written(node)


def is_product(node: Node) -> bool:
    """Whether ``node`` is a matmul or a convolution, whose inputs and result are buffers."""
    return getattr(node.target, "overloadpacket", None) in _PRODUCTS


def is_collective(node: Node) -> bool:
    """Whether ``node`` starts a functional collective, or waits for one."""
    if getattr(node.target, "namespace", None) != "_c10d_functional":
        return False
    return not schema(node).is_mutable and not schema(node).name.endswith(_POINT_TO_POINT)


def is_wait(node: Node) -> bool:
    return is_collective(node) and "wait_tensor" in schema(node).name


def is_random(node: Node) -> bool:
    """Whether ``node`` is known to draw. Attention and dropout are tagged even when they do not."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    if node.target.namespace != "aten":  # type: ignore[union-attr]
        return True
    given = arguments(node)
    switched_off = given.get("train") is False or given.get("training") is False
    return not (switched_off or given.get("dropout_p") == 0)


def written(node: Node) -> list[Node]:
    """The inputs that ``node`` changes in place."""
    if not (schema(node) and schema(node).is_mutable):
        return []
    given = arguments(node)
    names = [a.name for a in schema(node).arguments if a.alias_info and a.alias_info.is_write]
    leaves = pytree.tree_leaves([given.get(name) for name in names])
    return [leaf for leaf in leaves if isinstance(leaf, Node)]


def has_effect(node: Node) -> bool:
    """Whether ``node`` does more than compute, draw or take part in a functional collective."""
    if not is_call(node) or node.target is operator.getitem or is_collective(node):
        return False
    if node.target is torch.ops.higher_order.with_effects:
        return True
    if getattr(node.target, "namespace", None) == "_c10d_functional":
        return True
    return node.is_impure(impure_random=False)


def inner_nodes(node: Node) -> Iterator[Node]:
    """The nodes of the subgraphs that a higher-order op runs, at any depth."""
    for source in node.all_input_nodes:
        if source.op == "get_attr":
            member = operator.attrgetter(str(source.target))(node.graph.owning_module)
            modules = member.modules() if isinstance(member, GraphModule) else ()
            for module in modules:
                if isinstance(module, GraphModule):
                    yield from module.graph.nodes


def owners(nodes: Iterable[Node]) -> dict[Node, Node]:
    """For each node, the one that made its buffer: itself, unless it is an alias."""
    owner: dict[Node, Node] = {}
    for node in nodes:
        source = _aliased(node)
        owner[node] = node if source is None else owner.get(source, source)
    return owner


def readers(order: Iterable[Node], owner: Mapping[Node, Node]) -> dict[Node, list[Node]]:
    """For each owner of a buffer, the nodes that read its contents, in order."""
    found: dict[Node, list[Node]] = {node: [] for node in owner}
    for node in order:
        if not (is_view(node) or reads_shape_only(node) or node.target is aten.empty_like.default):
            for buffer in {owner[source] for source in node.all_input_nodes}:
                found[buffer].append(node)
    return found


def _aliased(node: Node) -> Node | None:
    if is_view(node) or is_wait(node):
        return node.all_input_nodes[0]
    return next(iter(written(node)), None)


def location(node: Node) -> str:
    """The user's code that made ``node``, to end an error message with."""
    trace = (node.meta.get("stack_trace") or "").rstrip()
    return f"\nThe node {node.name} comes from:\n{trace}" if trace else ""


def arrange(graph: Graph, order: Sequence[Node]) -> None:
    """Put all of the graph's nodes in this order, which ends in the output."""
    if list(graph.nodes) != list(order):
        for node in order[:-1]:
            order[-1].prepend(node)

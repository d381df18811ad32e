"""Recognises the parts of a loss that a loop can compute with less work than they spell out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from fxgraft.graph import arguments, is_tensor, packet, shape, size_key, value
from fxgraft_chunking.rules.chunk_rules import reduced_dims
from fxgraft_chunking.rules.families import CASTS, aten
from fxgraft_chunking.rules.scale_rules import is_zero

IsInternal = Callable[[Node, Node], bool]


def one_hot_dim(node: Node) -> int | None:
    """The dimension along which ``node`` scatters one entry for each row into zeros."""
    if packet(node) not in (aten.scatter, aten.scatter_add) or len(node.args) != 4 or node.kwargs:
        return None
    named = arguments(node)
    dim = named["dim"] % len(shape(node))
    expected = [1 if d == dim else size_key(size) for d, size in enumerate(shape(node))]
    operands: list[Any] = [named["index"], *filter(is_tensor, [named.get("src")])]
    fits = all([size_key(size) for size in shape(n)] == expected for n in operands)
    return dim if fits and is_zero(named["self"]) else None


def keeps_one_hot(node: Node, source: Node, dim: int) -> bool:
    """Whether ``node`` is one-hot along ``dim``, given that its input ``source`` is."""
    if len(shape(node)) != len(shape(source)) or node.args.count(source) != 1:
        return False
    if packet(node) is aten.mul:
        others = (shape(n) for n in node.all_input_nodes if n is not source and is_tensor(n))
        offset = dim - len(shape(node))
        return all(len(sizes) < -offset or size_key(sizes[offset]) == 1 for sizes in others)
    return packet(node) in (*CASTS, aten.alias, aten.neg) and value(node).is_floating_point()


def softmax_parts(node: Node, is_internal: IsInternal) -> tuple[Node, Node] | None:
    """For ``exp(z - log(sum(exp(z))))``: the inner exponential and the sum, to be divided."""

    def operand(user: Node, position: int, op: Any) -> Any:
        source: Any = user.args[position]
        while isinstance(source, Node) and is_internal(source, user):
            if packet(source) is op and not source.kwargs:
                return source
            if not _is_copy(source):
                break
            user, source = source, source.args[0]
        return None

    difference: Any = packet(node) is aten.exp and operand(node, 0, aten.sub)
    log = difference and operand(difference, 1, aten.log)
    total = log and operand(log, 0, aten.sum)
    exp = total and operand(total, 0, aten.exp)
    if not exp or exp.args[0] is not difference.args[0] or not is_internal(exp.args[0], difference):
        return None
    keeps_dims = len(shape(total)) == len(shape(exp))
    return (exp, total) if keeps_dims and value(exp).dtype == value(node).dtype else None


def is_sum_along(node: Node, dim: int) -> bool:
    if packet(node) is not aten.sum or node.kwargs.get("dtype"):
        return False
    source = node.all_input_nodes[0]
    is_alike = len(shape(node)) == len(shape(source)) and value(node).dtype == value(source).dtype
    return is_alike and reduced_dims(node) == [dim]


def _is_copy(node: Node) -> bool:
    is_idle_cast = packet(node) in CASTS and value(node).dtype == value(node.args[0]).dtype
    return is_idle_cast or packet(node) in (aten.alias, aten.detach)

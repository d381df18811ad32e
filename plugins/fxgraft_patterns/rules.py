"""The built-in rules. They see graphs after autograd, just before Inductor's own patterns do."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxgraft import Arg, CallFunction, KeywordArg, ListOf, Match, PatternSet, Refuse
from fxgraft.graph import flops, is_pointwise, is_view, numel, same_size, value
from fxgraft.inductor import matmuls

aten = torch.ops.aten
rules = PatternSet(quiet=True)


def _mm() -> CallFunction:
    return CallFunction(aten.mm.default, Arg(), Arg())


def _is_mm(capture: Any) -> bool:
    return isinstance(capture, Node) and capture.target is aten.mm.default


# Sweep 0: a sum that Inductor's own addmm pattern would compute twice.

_product = CallFunction(aten.mm.default, Arg(), Arg())


@rules.replace(CallFunction(aten.add.Tensor, _product, _product), sweep=0)
def doubled_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Inductor takes one ``m`` of ``m + m`` for a bias, and computes the product twice."""
    return torch.mm(a, b) * 2


# Sweep 1: products that can share a buffer.


_ONE_LAYER = 2
"""How many other products may lie between two that belong to one layer."""


def _holds_operands(match: Match) -> Refuse | None:
    """A fused product runs where the match ends, so its operands must live until then.

    That costs memory if they outweigh its result and other layers run meanwhile, as between the
    weight gradients of two microbatches. A graph's inputs are there anyway.
    """
    waiting = {node for node in match.nodes if node is not match.node}
    node, others = match.node.prev, 0
    while waiting and others <= _ONE_LAYER:
        others += node not in waiting and flops(node) > 0
        waiting.discard(node)
        node = node.prev
    for product in waiting:
        held = [operand for operand in product.all_input_nodes if not _is_input(operand)]
        if sum(map(numel, held)) > numel(product):
            return Refuse("it would keep the operands of an earlier product alive")
    return None


def _is_input(node: Node) -> bool:
    while is_view(node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.op in ("placeholder", "get_attr")


def _products_agree(match: Match) -> bool | Refuse:
    a, b, c, d = map(value, match.args)
    if a.dtype != c.dtype:
        return Refuse(f"the products are {a.dtype} and {c.dtype}")
    if not same_size((a.shape[0], b.shape[1]), (c.shape[0], d.shape[1])):
        return Refuse("the products differ in shape, and one is broadcast")
    if any(statically_known_true(t.numel() == 0) for t in (a, b, c, d)):
        return Refuse("a matrix is empty")
    if a.device.type not in ("cpu", "cuda", "xpu"):
        return False
    if a.device.type != "cpu" and not same_size(a.shape, c.shape):
        return Refuse("the Triton template needs equal inner sizes")
    return _holds_operands(match) or True


@rules.lower(CallFunction(aten.add.Tensor, _mm(), _mm()), check=_products_agree)
def mm_plus_mm(a: Any, b: Any, c: Any, d: Any) -> Any:
    return matmuls.mm_plus_mm(a, b, c, d)


def _one_dtype(match: Match) -> bool | Refuse:
    parts = [node for node in match.nodes if node is not match.node]
    if any(value(part).dtype != value(match.node).dtype for part in parts):
        return Refuse("the products differ in dtype")
    return len(parts) > 1 and (_holds_operands(match) or True)


@rules.lower(CallFunction(aten.cat.default, ListOf(_mm()), Arg()), check=_one_dtype)
def cat_mm(operands: list[tuple[Any, Any]], dim: int) -> Any:
    return matmuls.cat_in_place([matmuls.lower(aten.mm.default, *pair) for pair in operands], dim)


_addmm = CallFunction(aten.addmm.default, Arg(), Arg(), Arg(), beta=Arg(), alpha=Arg())


@rules.lower(CallFunction(aten.cat.default, ListOf(_addmm), Arg()), check=_one_dtype)
def cat_addmm(operands: list[tuple[Any, ...]], dim: int) -> Any:
    products = [
        matmuls.lower(aten.addmm.default, bias, a, b, beta=beta, alpha=alpha)
        for bias, a, b, beta, alpha in operands
    ]
    return matmuls.cat_in_place(products, dim)


_inner = CallFunction(aten.cat.default, KeywordArg("parts"), 1)
_slice = CallFunction(aten.slice.Tensor, _inner, 1, KeywordArg("start"), KeywordArg("end"))


def _bounds(parts: list[Any], start: Any, end: Any) -> tuple[Any, Any]:
    """The slice's bounds, counted from the left."""
    width = sum(part.shape[1] for part in parts)
    bounds = (0 if start is None else start, width if end is None else end)
    left, right = (n + width if statically_known_true(n < 0) else n for n in bounds)
    return left, right


def _within_first(match: Match) -> bool | Refuse:
    parts = list(map(value, match.kwargs["parts"]))
    if any(part.dim() < 2 for part in parts):
        return False
    start, end = _bounds(parts, value(match.kwargs["start"]), value(match.kwargs["end"]))
    if all(map(statically_known_true, (start >= 0, end >= 0, end <= parts[0].shape[1]))):
        return True
    return Refuse("the slice is not known to lie within the first input")


@rules.replace(CallFunction(aten.cat.default, [_inner, _slice], 1), check=_within_first)
def cat_slice_cat(parts: list[torch.Tensor], start: Any, end: Any) -> torch.Tensor:
    head = aten.slice.Tensor(parts[0], 1, *_bounds(parts, start, end))
    return torch.cat([*parts, head], 1)


# Sweep 2: whatever products are left take their addend as a bias.


def _is_bias(match: Match) -> bool | Refuse:
    addend = match.kwargs["bias"]
    bias, (a, b) = value(addend), map(value, match.args)
    shape = (a.shape[0], b.shape[1])
    if not isinstance(bias, torch.Tensor):
        return False
    if (bias.dtype, bias.device) != (a.dtype, a.device):
        return Refuse(f"the addend is {bias.dtype} on {bias.device}, unlike the product")
    if not same_size(value(match.node).shape, shape):
        return Refuse("the addend is larger than the product")
    if _is_mm(addend) and not same_size(bias.shape, shape):
        return False
    if _is_mm(addend) and len(addend.users) == 1 and all(addend > n for n in match.nodes[:-1]):
        return False  # the later product takes the earlier as its bias, and neither moves far
    # On a GPU, an add that fuses into the next kernel is cheaper than a bias.
    return a.device.type == "cpu" or not all(map(is_pointwise, match.node.users))


@rules.replace(CallFunction(aten.add.Tensor, KeywordArg("bias"), _mm()), check=_is_bias, sweep=2)
@rules.replace(CallFunction(aten.add.Tensor, _mm(), KeywordArg("bias")), check=_is_bias, sweep=2)
def addmm(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.addmm(bias, a, b)

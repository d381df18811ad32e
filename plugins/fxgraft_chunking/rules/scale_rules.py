"""The built-in answers to ``propagate_scale``, by family.

Each rests on one identity: ``op(s * a, b) == s * op(a, b)`` for every scalar ``s``.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Node

from fxgraft import Refuse, Scale
from fxgraft.graph import arguments, packet, tensors
from fxgraft_chunking.internals import tree_leaves
from fxgraft_chunking.rules.families import CASTS, FMA, RESHAPES, aten, aten_ops, prims

Rule = Callable[[Node, Mapping[Node, Scale]], Scale | Refuse]


def scale_rule(node: Node, scales: Mapping[Node, Scale]) -> Scale | Refuse | None:
    if node.target is operator.getitem:
        return scales[node.all_input_nodes[0]]
    rule = RULES.get(packet(node))
    if rule is None:
        return None
    if node.target is aten.view.dtype:
        return nonlinear(node, scales)
    if len(set(scales.values())) > 1:
        return Refuse(f"the inputs of {node.target} carry different factors")
    if not all(t.dtype.is_floating_point for t in tensors(node)):
        return Refuse(f"the result of {node.target} is not a float, so it cannot carry a factor")
    return rule(node, scales)


def linear(*terms: str) -> Rule:
    """An op that is a sum of terms, each linear in every one of its space-separated arguments.

    ``s`` factors out if each term holds it exactly once or is zero, and nothing else holds it.
    A list of tensors, as in ``cat``, counts as one term for each.
    """

    def rule(node: Node, scales: Mapping[Node, Scale]) -> Scale | Refuse:
        named = arguments(node)
        if named.get("rounding_mode") or named.get("reduce") not in (None, "add"):
            return Refuse(f"{node.target} is not linear with these arguments")
        products = []
        for term in terms:
            factors = [named.pop(name) for name in term.split() if name in named]
            if factors and isinstance(factors[0], (list, tuple)):
                products += [[item] for item in factors[0]]
            elif factors:
                products.append(factors)
        for name, argument in named.items():
            if any(_is_scaled(leaf, scales) for leaf in tree_leaves(argument)):
                return Refuse(f"{node.target} is not linear in its argument {name!r}")
        for factors in products:
            power = sum(_is_scaled(factor, scales) for factor in factors)
            if power > 1:
                return Refuse(f"both sides of {node.target} carry the factor, which squares it")
            if power == 0 and not any(map(is_zero, factors)):
                return Refuse(
                    f"one side of {node.target} carries the factor and the other does not"
                )
        return next(iter(scales.values()))

    return rule


def positively_homogeneous(*terms: str) -> Rule:
    """``max(s * a) == s * max(a)`` only for ``s >= 0``: a negative one picks the minimum."""

    def rule(node: Node, scales: Mapping[Node, Scale]) -> Scale | Refuse:
        if not all(scale.nonnegative for scale in scales.values()):
            return Refuse(f"{node.target} keeps a factor only if it is not negative; this may be")
        return linear(*terms)(node, scales)

    return rule


def nonlinear(node: Node, scales: Mapping[Node, Scale]) -> Refuse:
    return Refuse(f"{node.target} is not linear, so a factor cannot move past it")


def _is_scaled(argument: Any, scales: Mapping[Node, Scale]) -> bool:
    return isinstance(argument, Node) and argument in scales


def is_zero(argument: Any) -> bool:
    while packet(argument) in (*_MOVES, *CASTS):
        argument = argument.args[0]
    if packet(argument) in (aten.slice_scatter, aten.select_scatter):
        return all(map(is_zero, argument.args[:2]))
    if packet(argument) in (aten.full, aten.full_like):
        argument = argument.args[1]
    elif packet(argument) is aten.scalar_tensor:
        argument = argument.args[0]
    elif packet(argument) in (aten.zeros, aten.zeros_like, aten.new_zeros):
        return True
    return isinstance(argument, (int, float)) and argument == 0


_MOVES = [
    *RESHAPES,
    *aten_ops("alias clone detach expand permute t transpose slice select flip repeat"),
]
_FAMILIES: list[tuple[Rule, list[Any]]] = [
    (linear("self"), _MOVES),
    (
        linear("self"),
        aten_ops("neg sum mean cumsum gather index index_select tril triu div _to_copy"),
    ),
    (linear("self"), aten_ops("split split_with_sizes unbind")),
    (linear("a"), [prims.convert_element_type, prims.rev]),
    (linear("self other"), [aten.mul]),
    (linear("a b", "c"), [FMA]),
    (linear("self mat2"), [aten.mm, aten.bmm]),
    (linear("self", "mat1 mat2"), [aten.addmm]),
    (linear("self", "other"), [aten.add, aten.sub, aten.rsub, aten.where]),
    (linear("self", "src", "value"), aten_ops("scatter scatter_add slice_scatter select_scatter")),
    (linear("self", "value"), [aten.masked_fill, aten.constant_pad_nd]),
    (linear("self", "values"), [aten.index_put, aten._unsafe_index_put]),
    (linear("tensors"), [aten.cat, aten.stack]),
    (positively_homogeneous("self"), aten_ops("amax amin abs relu")),
    (positively_homogeneous("self", "other"), [aten.maximum, aten.minimum]),
    (nonlinear, aten_ops("exp expm1 log log1p tanh sigmoid sin cos erf sqrt rsqrt reciprocal pow")),
    (nonlinear, aten_ops("eq ne lt le gt ge sign clamp clamp_min clamp_max round floor ceil")),
]
RULES: dict[Any, Rule] = {op: rule for rule, ops in _FAMILIES for op in ops}

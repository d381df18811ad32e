"""The built-in answers to ``propagate_chunk``, by family.

Reshapes, and slices along the rows, are not here. They change which rows a value holds, which
``plan.rows`` tracks.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from fxgraft import Refuse, Split
from fxgraft.graph import (
    Effect,
    arguments,
    effect_of,
    is_pointwise,
    is_tensor,
    packet,
    same_size,
    shape,
    tensors,
    value,
    written,
)
from fxgraft_chunking.rules import layer_rules
from fxgraft_chunking.rules.families import aten, aten_ops, in_each_result, prims

Rule = Callable[[Node, Mapping[Node, int]], Split | Refuse]


def chunk_rule(node: Node, splits: Mapping[Node, int]) -> Split | Refuse | None:
    if Effect.RANDOM in effect_of(node):
        return Refuse(f"{node.target} is random, and would draw other numbers in chunks")
    if node.target is operator.getitem or not hasattr(node.target, "_schema"):
        return None
    if written(node):
        return Refuse(f"{node.target} writes to its input")
    if node.target is aten.view.dtype and same_size(shape(node), shape(node.all_input_nodes[0])):
        return pointwise(node, splits)
    # max and min are pointwise with a second tensor, and reductions without.
    if is_pointwise(node) or node.target in (aten.max.other, aten.min.other):
        return pointwise(node, splits)
    rule = RULES.get(packet(node)) or layer_rules.RULES.get(packet(node))
    return rule(node, splits) if rule else None


def _mixes_rows(node: Node) -> Refuse:
    return Refuse(f"{node.target} works across the rows that would be split")


def _rank(node: Node) -> int:
    return tensors(node)[0].ndim


def pointwise(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
    """Shapes align from the right. An input of size 1 there is broadcast, and stays whole."""
    from_right = {dim - _rank(source) for source, dim in splits.items()}
    if len(from_right) > 1:
        return _mixes_rows(node)
    dim = from_right.pop()
    size = tensors(node)[0].shape[dim]
    inputs = {
        source: dim + _rank(source)
        for source in node.all_input_nodes
        if is_tensor(source) and _rank(source) >= -dim and not same_size([shape(source)[dim]], [1])
    }
    if not all(same_size([shape(source)[d]], [size]) for source, d in splits.items()):
        return _mixes_rows(node)
    return Split(in_each_result(node, dim + _rank(node)), inputs)


def reduced_dims(node: Node) -> list[int]:
    named = arguments(node)
    dims = named.get("dim", named.get("dims"))
    rank = _rank(node.all_input_nodes[0])
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims)


def reduction(join: Any = None) -> Rule:
    """A reduction of other dimensions keeps the rows. One over the rows needs a ``join``."""

    def rule(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
        [dim], reduced = splits.values(), reduced_dims(node)
        if dim in reduced:
            return Split(join) if join else _mixes_rows(node)
        kept = _rank(node) == _rank(node.all_input_nodes[0])
        return Split(in_each_result(node, dim if kept else dim - sum(d < dim for d in reduced)))

    return rule


def along(*operands: str, dim_name: str = "dim") -> Rule:
    """An op that mixes entries only along ``dim``. Its ``operands`` agree in every other size."""

    def rule(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
        named = arguments(node)
        given = [named.get(name) for name in operands]
        flat = [item for g in given for item in (g if isinstance(g, (list, tuple)) else [g])]
        inputs: list[Any] = [item for item in flat if is_tensor(item)]
        dims = named[dim_name]
        dim, rank = next(iter(splits.values())), _rank(inputs[0])
        worked = [d % rank for d in ([dims] if isinstance(dims, int) else dims)]
        if set(splits.values()) != {dim} or dim in worked or not set(splits) <= set(inputs):
            return _mixes_rows(node)
        # gather and scatter accept an index with fewer rows, which means the leading ones.
        size = shape(next(iter(splits)))[dim]
        if not all(_rank(i) == rank and same_size([shape(i)[dim]], [size]) for i in inputs):
            return Refuse(f"the inputs of {node.target} differ in their number of rows")
        return Split(in_each_result(node, dim), dict.fromkeys(inputs, dim))

    return rule


def or_summed(rule: Rule) -> Rule:
    """For a scatter that adds."""
    return lambda node, splits: layer_rules.summed_scatter(node, splits) or rule(node, splits)


def roll(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
    """With no dimensions it rolls the flattened tensor."""
    is_flat = not arguments(node)["dims"]
    return _mixes_rows(node) if is_flat else along("self", dim_name="dims")(node, splits)


def select(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
    [(source, dim)] = splits.items()
    dropped = arguments(node)["dim"] % _rank(source)
    return (
        _mixes_rows(node) if dim == dropped else Split(in_each_result(node, dim - (dropped < dim)))
    )


def permute(node: Node, splits: Mapping[Node, int]) -> Split:
    [dim] = splits.values()
    return Split([d % _rank(node) for d in arguments(node)["dims"]].index(dim))


def expand(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
    [(source, dim)] = splits.items()
    out = dim + _rank(node) - _rank(source)
    return Split(out) if same_size([shape(source)[dim]], [shape(node)[out]]) else _mixes_rows(node)


def pad(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
    [dim] = splits.values()
    first = 2 * (_rank(node) - 1 - dim)
    untouched = all(amount == 0 for amount in arguments(node)["pad"][first : first + 2])
    return Split(dim) if untouched else _mixes_rows(node)


def index(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
    """Indexing, or its backward, with one index vector that picks columns or table rows."""
    named = arguments(node)
    table, values = named["self"], named.get("values")
    used = [(dim, item) for dim, item in enumerate(named["indices"]) if item is not None]
    if values is None and used and set(splits) == {table} and splits[table] < used[0][0]:
        axes = [axis for axis, _ in used]
        is_run = axes == [*range(axes[0], axes[-1] + 1)]  # else the indexed dimensions go first
        if is_run and all(value(item).dtype != torch.bool for _, item in used):
            return Split(splits[table])
    if values is None and len(used) > 1 and table not in splits and used[0][0] == 0:
        return _by_several_indices(node, [item for _, item in used], splits, used[-1][0])
    if len(used) != 1 or value(used[0][1]).dtype == torch.bool:
        return _mixes_rows(node)
    [(axis, picks)], (source, dim) = used, next(iter(splits.items()))
    if values is None and dict(splits) == {picks: dim}:
        return Split(axis + dim)
    if picks in splits or _rank(picks) != 1 or dim == axis or set(splits.values()) != {dim}:
        return _mixes_rows(node)
    if values is None:
        return Split(dim)
    if _rank(source) != _rank(table):
        return _mixes_rows(node)
    position = dim - _rank(table)
    if splits.get(values, position + _rank(values)) != position + _rank(values):
        return _mixes_rows(node)  # values align from the right, so that dimension is another
    if _rank(values) < -position or same_size([shape(values)[position]], [1]):
        return Split(dim, {table: dim})
    return Split(dim, {table: dim, values: position + _rank(values)})


def _by_several_indices(
    node: Node, indices: list[Node], splits: Mapping[Node, int], last: int
) -> Split | Refuse:
    """The indices are broadcast against each other, and give the result's first dimensions."""
    rank = max(map(_rank, indices))
    dims = {dim + rank - _rank(source) for source, dim in splits.items()}
    if len(dims) > 1 or last >= len(indices) or any(value(i).dtype == torch.bool for i in indices):
        return _mixes_rows(node)
    [dim] = dims
    own = {item: dim - rank + _rank(item) for item in indices}
    inputs = {i: d for i, d in own.items() if d >= 0 and not same_size([shape(i)[d]], [1])}
    return Split(dim, inputs) if splits.keys() <= inputs.keys() else _mixes_rows(node)


def transpose(node: Node, splits: Mapping[Node, int]) -> Split:
    [dim], named = splits.values(), arguments(node)
    first, second = (named.get(name, d) % _rank(node) for name, d in (("dim0", 0), ("dim1", -1)))
    return Split({first: second, second: first}.get(dim, dim))


def stack(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
    named, dims = arguments(node), set(splits.values())
    if len(dims) > 1:
        return _mixes_rows(node)
    [dim] = dims
    return Split(dim + (named["dim"] % _rank(node) <= dim), dict.fromkeys(named["tensors"], dim))


def matmul(node: Node, splits: Mapping[Node, int]) -> Split | Refuse:
    """As an einsum: a split index that survives splits the result, and ``k`` is summed over."""
    *bias, left, right = (arg for arg in node.args if isinstance(arg, Node))
    batch = "b" * (_rank(node) - 2)
    labels = [(left, batch + "mk"), (right, batch + "kn")]
    labels += [(b, "mn"[2 - _rank(b) :]) for b in bias]
    split = {letters[splits[source]] for source, letters in labels if source in splits}
    if len(split) != 1 or left is right:
        return _mixes_rows(node)
    letter = split.pop()
    if letter == "k" and bias:
        return Refuse(f"{node.target} would add its bias once for every chunk")
    inputs = {
        source: letters.index(letter)
        for source, letters in labels
        if letter in letters and not same_size([shape(source)[letters.index(letter)]], [1])
    }
    return Split("sum" if letter == "k" else (batch + "mn").index(letter), inputs)


_FAMILIES: list[tuple[Rule, list[Any]]] = [
    (reduction("sum"), [aten.sum]),
    (reduction("amax"), [aten.amax]),
    (reduction("amin"), [aten.amin]),
    (reduction(), aten_ops("mean prod max min argmax argmin any all var std var_mean logsumexp")),
    (reduction(), [aten.linalg_vector_norm, prims.var]),
    (along("self"), aten_ops("slice split split_with_sizes cumsum cumprod logcumsumexp topk sort")),
    (along("self"), aten_ops("_softmax _log_softmax index_select")),
    (along("self", dim_name="dims"), [aten.flip]),
    (roll, [aten.roll]),
    (along("a", dim_name="dims"), [prims.rev]),
    (along("self", "index", "src"), aten_ops("gather scatter scatter_reduce")),
    (or_summed(along("self", "index", "src")), [aten.scatter_add]),
    (along("self", "src"), [aten.slice_scatter]),
    (along("tensors"), [aten.cat]),
    (select, [aten.select, aten.unbind]),
    (permute, [aten.permute]),
    (transpose, [aten.transpose, aten.t]),
    (stack, [aten.stack]),
    (along("self"), aten_ops("unsafe_split _safe_softmax _fft_r2c _fft_c2r _fft_c2c glu")),
    (along("grad_output", "output"), aten_ops("_softmax_backward_data _log_softmax_backward_data")),
    (pointwise, aten_ops("_to_copy detach alias zeros_like ones_like full_like masked_fill _conj")),
    (pointwise, aten_ops("gelu_backward silu_backward softplus_backward leaky_relu hardswish elu")),
    (expand, [aten.expand]),
    (pad, [aten.constant_pad_nd]),
    (index, aten_ops("index _unsafe_index _unsafe_index_put")),
    (or_summed(index), [aten.index_put]),
    (matmul, [aten.mm, aten.addmm, aten.bmm]),
]
RULES: dict[Any, Rule] = {op: rule for rule, ops in _FAMILIES for op in ops}

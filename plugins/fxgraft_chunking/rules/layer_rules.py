"""The answers to ``propagate_chunk`` for a model's layers: convolutions, norms and attention."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from fxgraft import Refuse, Split
from fxgraft.graph import arguments, packet, same_size, shape, value
from fxgraft_chunking.rules.families import aten, aten_ops, in_each_result
from fxgraft_chunking.rules.scale_rules import is_zero

Splits = Mapping[Node, int]


def _refuse(node: Node, what: str) -> Refuse:
    return Refuse(f"{node.target} works across {what}")


def _only(node: Node, splits: Splits, name: str) -> int | None:
    """The dimension of that argument, if no other is split."""
    source = arguments(node)[name]
    is_alone = splits.keys() == {source} and list(node.args).count(source) == 1
    return splits[source] if is_alone else None


def convolution(node: Node, splits: Splits) -> Split | Refuse:
    """By samples; by output channels; or by input channels, whose results add up."""
    named = arguments(node)
    x, weight, bias = named["input"], named["weight"], named["bias"]
    outputs = int(named["transposed"])  # the weight's dimension for them
    if _only(node, splits, "input") == 0:
        return Split(0)
    if named["groups"] == 1 and x is not weight:
        by_outputs = {weight: outputs} | ({} if bias is None else {bias: 0})
        if splits.items() <= by_outputs.items():
            return Split(1, by_outputs)
        if bias is None and splits.items() <= (by_inputs := {x: 1, weight: 1 - outputs}).items():
            return Split("sum", by_inputs)
    return _refuse(node, "neighbouring pixels, and channels")


def spatial(count: int) -> Callable[[Node, Splits], Split | Refuse]:
    """An op on the last ``count`` dimensions of its one tensor."""

    def rule(node: Node, splits: Splits) -> Split | Refuse:
        dim, rank = _only(node, splits, "self"), len(shape(node.all_input_nodes[0]))
        if dim is None or dim >= rank - count:
            return _refuse(node, "neighbouring pixels")
        return Split(in_each_result(node, dim))

    return rule


def layer_norm(node: Node, splits: Splits) -> Split | Refuse:
    named, dim = arguments(node), _only(node, splits, "input")
    is_apart = dim is not None and dim < len(shape(named["input"])) - len(named["normalized_shape"])
    return Split(in_each_result(node, dim)) if is_apart else _refuse(node, "each row's features")  # type: ignore[arg-type]


def batch_norm(node: Node, splits: Splits) -> Split | Refuse:
    """By channels. With its running statistics in use, along any dimension."""
    named = arguments(node)
    names = ("weight", "bias", "running_mean", "running_var")
    channels = {named["input"]: 1} | {named[name]: 0 for name in names if named.get(name)}
    if splits.items() <= channels.items():
        return Split((1, 0, 0), channels)
    if (dim := _only(node, splits, "input")) is not None and not named.get("training"):
        return Split((dim, 0, 0))
    return _refuse(node, "the whole batch")


def attention(node: Node, splits: Splits) -> Split | Refuse:
    """By samples, by heads, or by queries if no query's position matters."""
    named = arguments(node)
    query, key, values = named["query"], named["key"], named["value"]
    dim, mask = next(iter(splits.values())), named.get("attn_mask") or named.get("attn_bias")
    if len(shape(query)) != 4 or (mask and len(shape(mask)) != 4):
        return _refuse(node, "operands of this rank")
    inputs = {query: dim}
    if dim < 2 and same_size([shape(query)[dim]], [shape(key)[dim]]):
        inputs |= {key: dim, values: dim}
    elif dim != 2 or named["is_causal"] or query in (key, values):
        return _refuse(node, "all keys")
    if mask and not same_size([shape(mask)[dim]], [1]):
        inputs[mask] = dim
    is_sound = splits.items() <= inputs.items()
    return Split(in_each_result(node, dim), inputs) if is_sound else _refuse(node, "all keys")


def embedding(node: Node, splits: Splits) -> Split | Refuse:
    """A gradient that is scaled by each index's frequency counts all rows."""
    dim = _only(node, splits, "indices")
    is_apart = dim is not None and not arguments(node)["scale_grad_by_freq"]
    return Split(dim) if is_apart else _refuse(node, "its table")  # type: ignore[arg-type]


def summed_scatter(node: Node, splits: Splits) -> Split | None:
    """For rows that are added to zeros, as a graph's edges are to its vertices."""
    named = arguments(node)
    if packet(node) is aten.scatter_add:
        dim = named["dim"] % max(1, len(shape(node)))
        rows = {named["index"]: dim, named["src"]: dim}
    elif named["accumulate"] and len(named["indices"]) == 1:
        [index], values = named["indices"], named["values"]
        if len(shape(index)) != 1 or len(shape(values)) != len(shape(node)):
            return None
        rows = {index: 0, values: 0} if value(index).dtype != torch.bool else {}
    else:
        return None
    if not (splits.items() <= rows.items() and is_zero(named["self"])) or named["self"] in rows:
        return None
    first, second = ([shape(source)[dim]] for source, dim in [*rows.items(), *rows.items()][:2])
    return Split("sum", rows) if same_size(first, second) else None


def index_add(node: Node, splits: Splits) -> Split | Refuse:
    """What the rows add to zeros can be added up. Along another dimension they stay rows."""
    named = arguments(node)
    base, source, dim = named["self"], named["source"], named["dim"] % max(1, len(shape(node)))
    if splits.items() <= (summed := {named["index"]: 0, source: dim}).items():
        return Split("sum", summed) if is_zero(base) else _refuse(node, "what it adds to")
    other = next(iter(splits.values()))
    is_apart = other != dim and splits.items() <= (alike := {base: other, source: other}).items()
    return Split(other, alike) if is_apart else _refuse(node, "the rows that it picks")


def by_samples(*names: str) -> Callable[[Node, Splits], Split | Refuse]:
    """An op whose first dimension is a batch, in each of these operands."""

    def rule(node: Node, splits: Splits) -> Split | Refuse:
        batched = {arguments(node)[name]: 0 for name in names}
        sizes = ([len(shape(x)), *shape(x)[:1]] for x in batched)
        is_alike = all(same_size(own, [len(shape(node)), shape(node)[0]]) for own in sizes)
        is_apart = splits.items() <= batched.items() and is_alike and len(shape(node)) > 2
        return Split(0, batched) if is_apart else _refuse(node, "each sample's entries")

    return rule


def likelihood(node: Node, splits: Splits) -> Split | Refuse:
    """With no reduction, each label has its own loss."""
    named, (source, dim) = arguments(node), next(iter(splits.items()))
    dim -= source is named["self"] and dim > 0
    rows = {named["target"]: dim, named["self"]: dim + (dim > 0)}
    is_apart = splits.items() <= rows.items() and len(shape(named["self"])) > 1
    if is_apart and not named["reduction"]:
        return Split((dim, "sum"), rows)
    return _refuse(node, "all labels" if is_apart else "the classes")


def complex_view(node: Node, splits: Splits) -> Split | Refuse:
    [dim] = splits.values()
    return Split(dim) if dim < len(shape(node)) else _refuse(node, "the parts of a number")


def _of_rank(count: int) -> list[Any]:
    names = f"replication_pad{count}d reflection_pad{count}d upsample_nearest{count}d"
    names += (
        f" _upsample_nearest_exact{count}d upsample_{('', 'bi', 'tri')[count - 1]}linear{count}d"
    )
    pools = f" max_pool{count}d_with_indices avg_pool{count}d _adaptive_avg_pool{count}d"
    return aten_ops(names + (pools + f" adaptive_max_pool{count}d") * (count > 1))


_KERNELS = "flash_attention_for_cpu flash_attention efficient_attention cudnn_attention"
_FAMILIES: list[tuple[Any, list[Any]]] = [
    (convolution, [aten.convolution]),
    *((spatial(count), _of_rank(count)) for count in (1, 2, 3)),
    (spatial(2), aten_ops("upsample_bicubic2d tril triu")),
    (by_samples("input", "grid"), [aten.grid_sampler_2d, aten.grid_sampler_3d]),
    (by_samples("x1", "x2"), [aten._cdist_forward]),
    (by_samples("self", "batch1", "batch2"), [aten.baddbmm]),
    (likelihood, [aten.nll_loss_forward, aten.nll_loss2d_forward]),
    (spatial(3), [aten.im2col, aten.pixel_shuffle, aten.pixel_unshuffle]),
    (layer_norm, [aten.native_layer_norm]),
    (
        batch_norm,
        aten_ops("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"),
    ),
    (attention, [getattr(aten, f"_scaled_dot_product_{name}") for name in _KERNELS.split()]),
    (embedding, [aten.embedding]),
    (index_add, [aten.index_add]),
    (complex_view, [aten.view_as_complex, aten.view_as_real]),
]
RULES = {op: rule for rule, ops in _FAMILIES for op in ops}

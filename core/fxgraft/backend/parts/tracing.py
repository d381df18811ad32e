"""Restates a captured graph as the ATen ops of its forward, for autograd to differentiate."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils._pytree import tree_map_only

from fxgraft.graph import closure, effect_of, guess_size, is_call, learns_a_size, value
from fxgraft.graph.values import tensors_in

aten = torch.ops.aten
ORIGIN = "fxgraft_origin"
"""In ``meta``, the place of the captured node that an op comes from."""
VOCABULARY = 2048
"""A loss over this many classes or more is left whole, for a pass to chunk."""
_KEPT = ("stack_trace", "nn_module_stack", "custom")
_LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits soft_margin_loss"
_IN_PLACE = ("index_add_", "index_put_", "scatter_add_", "masked_fill_")
_SPLITS = (aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
_LARGEST_CONSTANT = 256
_NO_REDUCTION, _MEAN = 0, 1


class NoParts(Exception):
    """Its text says why the graph cannot be run in parts."""


def traced(gm: GraphModule, examples: Sequence[Any]) -> GraphModule:
    """``examples`` are fake. Raises NoParts."""
    for node in gm.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            raise NoParts(f"it holds a {node.target.name()}")
        if node.target in (torch.autograd.backward, "backward"):
            raise NoParts("it holds its own backward")
    if any(type(x) is not FakeTensor or x.layout != torch.strided for x in tensors_in([*examples])):
        raise NoParts("it takes a sparse tensor or a tensor subclass")
    tracer = _Tracer(gm)
    with detect_fake_mode(examples), enable_python_dispatcher():  # type: ignore[union-attr]
        forward = make_fx(tracer.run, decomposition_table=_decompositions())(*examples)
    graph = forward.graph
    if any(map(learns_a_size, graph.nodes)):
        raise NoParts("some of its sizes depend on data")
    _undo_saves(graph.find_nodes(op="call_function", target=aten.detach.default), tracer.inner)
    for node in [*graph.nodes]:
        _make_out_of_place(node)
        if node.target is aten.lift_fresh_copy.default:
            _spell_out(node, forward)
    for node in reversed([*graph.nodes]):
        if not node.users and (node.op == "get_attr" or (is_call(node) and not effect_of(node))):
            graph.erase_node(node)
    if graph.find_nodes(op="get_attr"):
        raise NoParts("it holds a constant tensor")
    return forward


class _Tracer(Interpreter):
    def __init__(self, gm: GraphModule) -> None:
        super().__init__(gm)
        self._places = {node: place for place, node in enumerate(gm.graph.nodes)}
        self.inner: set[Node] = set()
        """The ops of a backward that the graph runs itself, as ``torch.func.grad`` does."""
        self._trains = torch.is_grad_enabled()

    def fetch_args_kwargs_from_env(self, node: Node) -> tuple[Any, Any]:
        """The ops will run with gradients on, so ``no_grad`` must show in them."""
        arguments = super().fetch_args_kwargs_from_env(node)
        if torch.is_grad_enabled() or not self._trains or not is_call(node):
            return arguments
        return tree_map_only(
            torch.Tensor, lambda x: x.detach() if x.requires_grad else x, arguments
        )

    def run_node(self, node: Node) -> Any:
        graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        last, result = graph._root.prev, super().run_node(node)
        is_inner = getattr(node.target, "__name__", "") in ("grad", "_autograd_grad")
        if is_inner and not torch._C._are_functorch_transforms_active():
            raise NoParts("it holds its own backward")
        while (last := last.next).op != "root":
            last.meta |= {key: node.meta[key] for key in _KEPT if key in node.meta}
            last.meta[ORIGIN] = self._places[node]
            self.inner.update([last] * is_inner)
        return result


def _undo_saves(detaches: Sequence[Node], inner: set[Node]) -> None:
    """Autograd detaches a result to save it, and gives it its history back for the backward."""
    for node in reversed(detaches):
        if node in inner or inner.issuperset(node.users):
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            node.graph.erase_node(node)


def base_of(node: Node) -> Node | None:
    """The value whose memory this one shares."""
    source = next(iter(node.all_input_nodes), None)
    if node.target is operator.getitem and source is not None:
        return source if base_of(source) else None
    if not isinstance(op := node.target, OpOverload):
        return None
    is_alias = any(result.alias_info for result in op._schema.returns)
    return source if is_alias or op.overloadpacket in (*_SPLITS, aten._unsafe_view) else None


def _make_out_of_place(node: Node) -> None:
    """If nothing reads the old memory afterwards, but through this node."""
    name = op._opname if isinstance(op := node.target, OpOverload) else ""
    twin = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name else None  # type: ignore[union-attr]
    if twin is None or not name.endswith("_") or torch.Tag.nondeterministic_seeded in twin.tags:
        return
    if torch.Tag.pointwise not in twin.tags and name not in _IN_PLACE:
        return
    chain = [*closure(node.all_input_nodes[:1], lambda view: filter(None, [base_of(view)]))]
    siblings = {  # the other results of a split lie elsewhere in that memory
        user
        for split in chain
        if getattr(split.target, "overloadpacket", None) in _SPLITS
        for user in split.users
        if user not in chain
    }
    others = siblings | {node}
    aliases = closure(chain, lambda n: (u for u in n.users if base_of(u) is n and u not in others))
    is_read = any(user > node and user not in siblings for alias in aliases for user in alias.users)
    dtypes = {
        x.dtype for x in tensors_in([*map(value, node.all_input_nodes)]) if x.is_floating_point()
    }
    if is_call(chain[-1]) and not is_read and dtypes <= {value(node).dtype}:
        node.target = twin


def _spell_out(node: Node, forward: GraphModule) -> None:
    constant = getattr(forward, str(node.all_input_nodes[0].target), None)
    if type(constant) is torch.Tensor and constant.numel() <= _LARGEST_CONSTANT:
        with torch.utils._python_dispatch._disable_current_modes():
            node.target, node.args = torch.tensor, (constant.tolist(),)
        node.kwargs = {"dtype": constant.dtype, "device": constant.device}


def _decompositions() -> dict[Any, Any]:
    """Each takes out of an op what would keep it from running on some of the rows."""
    table = get_decompositions([getattr(aten, name) for name in _LOSSES.split()])
    for op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        table[op] = partial(_nll, op)
    for name in ("index_add", "scatter_add"):
        table[getattr(aten, name).default] = partial(_added, getattr(aten, f"{name}_").default)
    for name, fill in (("zeros", 0), ("ones", 1)):
        table[getattr(aten, f"{name}_like").default] = partial(_full_like, fill=fill)
        table[getattr(aten, f"new_{name}").default] = partial(_new_full, fill=fill)
    table |= {aten.full_like.default: _full_like, aten.new_full.default: _new_full}
    table |= {aten.mean.default: _mean, aten.mean.dim: _mean}
    table |= {aten.native_group_norm.default: _group_norm, aten.convolution.default: _convolution}
    return table | ({aten.native_dropout.default: _dropout} if config.fallback_random else {})


def _nll(op: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    """Each label's loss, and then their sum."""
    if reduction == _NO_REDUCTION or x.dim() < 2 or guess_size(x.shape[1]) >= VOCABULARY:
        return NotImplemented
    wide, weights = torch.promote_types(x.dtype, torch.float32), target != ignored
    if weight is not None:
        weights = torch.where(weights, weight[torch.where(weights, target, 0).long()], 0)
    loss = op(x, target, weight, _NO_REDUCTION, ignored)[0].sum(dtype=wide)
    total = weights.sum(dtype=wide)
    return (loss / total if reduction == _MEAN else loss).to(x.dtype), total.to(x.dtype)


def _new_full(
    x: Any, size: Any, fill: Any, *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    """It need not wait for a tensor that only gives it its type."""
    return torch.full(size, fill, dtype=dtype or x.dtype, device=device or x.device)


def _full_like(x: Any, fill: Any, *, memory_format: Any = None, **named: Any) -> Any:
    is_plain = x.is_contiguous() and memory_format in (None, torch.preserve_format)
    return _new_full(x, x.shape, fill, **named) if is_plain else NotImplemented


def _mean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not x.dim():
        return NotImplemented
    dims, dtype = dim or [*range(x.dim())], dtype or x.dtype
    total = x.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / math.prod(x.shape[d] for d in dims)).to(dtype)


def _added(in_place: Any, base: Any, *rest: Any, **named: Any) -> Any:
    zeros = torch.zeros(base.shape, dtype=base.dtype, device=base.device)
    return base + in_place(zeros, *rest, **named)


def _group_norm(
    x: Any, weight: Any, bias: Any, count: Any, channels: int, pixels: Any, groups: int, eps: float
) -> Any:
    wide = x.reshape(count, groups, channels // groups, pixels)
    wide = wide.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, (2, 3), correction=0, keepdim=True)
    normal = ((wide - mean) * (scale := (variance + eps).rsqrt())).reshape(x.shape)
    shape = (channels, *[1] * (x.dim() - 2))
    normal = normal if weight is None else normal * weight.view(shape)
    normal = normal if bias is None else normal + bias.view(shape)
    return normal.to(x.dtype), mean.view(count, groups), scale.view(count, groups)


def _convolution(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """In a sum over parts of the channels, the bias must be added once."""
    if bias is None or x.dtype != torch.float32 or guess_size(x.shape[0]) > 1:
        return NotImplemented
    return aten.convolution.default(x, weight, None, *rest) + bias.view(-1, *[1] * (x.dim() - 2))


def _dropout(x: Any, p: float, train: bool | None) -> Any:
    """Eager draws for all rows at once, so that mask is drawn before the parts run."""
    if train is False or not 0 < p < 1 or getattr(x, "is_blank", False):
        return NotImplemented
    like = torch.empty_like(x)
    blank: Any = torch.empty_strided(like.shape, like.stride(), dtype=x.dtype, device=x.device)
    blank.is_blank = True
    mask = aten.native_dropout.default(blank, p, True)[1]
    return x * mask * (1 / (1 - p)), mask

"""What kind of work a node is, how much of it, and in which part of a training step."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxgraft.graph.aliasing import is_view
from fxgraft.graph.calls import bare_name, invocation
from fxgraft.graph.effects import Effect, effect_of, is_custom_op
from fxgraft.graph.sizes import SYMBOLIC, guess_size
from fxgraft.graph.values import is_scalar, leaves
from fxgraft.inductor.internals.ops import OpOverload, schema_of

PRECOMPUTE = "fxgraft_precompute"
"""In ``meta``, names the plugin that wants this node run once, if it reads only weights."""
SPARED = "fxgraft_spared"
_UNTAGGED_POINTWISE = {
    "convert_element_type",
    "_to_copy",
    "alias",
    "detach",
    "clone",
    "copy",
    "fma",
}


def is_call(node: Node) -> bool:
    return node.op.startswith("call")


def is_tangent(node: Node) -> bool:
    """Whether this input of a joint or a backward graph is the gradient of an output."""
    return node.op == "placeholder" and str(node.target).startswith("tangents")


def is_freed(node: Node) -> bool:
    """Whether the value dies in this graph, as all do but the function's own inputs."""
    is_saved = node.op == "placeholder" and not str(node.target).startswith(("primals", "arg"))
    return is_call(node) or is_saved


def is_spared(tangent: Node) -> bool:
    """Whether a pass expects this tangent to be zeros, which then take no memory."""
    return bool(tangent.meta.get(SPARED))


def is_backward(node: Node) -> bool:
    """Whether autograd made the node, or the user has annotated it as part of a backward."""
    custom = node.meta.get("custom") or {}
    return bool(
        node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
        or node.meta.get("autograd_backward")
        or custom.get("phase") == "backward"
        or custom.get("remat_pass_tag") == "is_backward"
    )


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result is a pure function of the inputs' elements there."""
    op = node.target
    if not isinstance(op, OpOverload):
        return False
    is_listed = bare_name(op) in _UNTAGGED_POINTWISE and not is_custom_op(op)
    is_elementwise = is_listed or torch.Tag.pointwise in op.tags
    return is_elementwise and not effect_of(node) & (Effect.RANDOM | Effect.WRITES)


def launches_kernel(node: Node) -> bool:
    """False for inputs, constants, views, arithmetic on sizes and ops that only mark or check."""
    op = invocation(node).target
    if isinstance(op, OpOverload) and not (schema_of(op).returns or schema_of(op).is_mutable):
        return False
    return is_call(node) and not is_view(node) and not is_scalar(node)


def learns_a_size(node: Node) -> bool:
    """Whether the node reads a size out of tensor data, as ``item`` and ``nonzero`` do."""
    return node.op != "placeholder" and bool(node.meta.get("unbacked_bindings"))


def has_learned_size(node: Node) -> bool:
    sized = [v for v in leaves(node.meta.get("val")) if isinstance(v, (torch.Tensor, *SYMBOLIC))]
    return bool(free_unbacked_symbols(sized))


def flops(node: Node) -> int:
    """The node's floating-point operations by its formula, or 0 if it has none."""
    from torch.utils.flop_counter import flop_registry

    call = invocation(node)
    if not isinstance(call.target, OpOverload):
        return 0
    formula = flop_registry.get(call.target.overloadpacket)
    if formula is None and not bare_name(call.target).startswith("_scaled_dot_product"):
        return 0
    args, kwargs = map_arg((call.args, call.kwargs), lambda n: _shapes(n.meta.get("val")))
    try:
        if formula is not None:
            return int(formula(*args, **kwargs, out_val=_shapes(node.meta.get("val"))))
        named = call._replace(args=args, kwargs=kwargs).named()
        matmuls = 5 if "backward" in bare_name(call.target) else 2
        return matmuls * 2 * math.prod(named["query"]) * named["key"][-2]
    except Exception:  # a formula that needs more than shapes; the node is costed by its bytes
        return 0


def _shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.Size(map(guess_size, value.shape))
    if isinstance(value, (list, tuple)):
        return tuple(map(_shapes, value))
    return guess_size(value) if isinstance(value, torch.SymInt) else value

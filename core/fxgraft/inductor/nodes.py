"""What Inductor will make of a node, and how much work it is. Nothing here adds a shape guard."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node, map_arg

from fxgraft.inductor.effects import (
    Effect,
    aliased,
    awaited,
    call_of,
    collective_kind,
    effect_of,
    is_scalar,
    is_view,
    launches_kernel,
    learns_a_size,
)
from fxgraft.inductor.sizes import known_symbols, size_hint

__all__ = [
    "aliased",
    "awaited",
    "collective_kind",
    "flops",
    "group_size",
    "guess_size",
    "is_fusible",
    "is_view",
    "launches_kernel",
    "operands",
    "tensors",
]

_UNKNOWN_SIZE = 1024
# These have lowerings and no FLOP formula, yet each lowering calls a library's matmul or conv.
_LIBRARY_NAMESPACES = ("mkldnn", "mkl", "onednn", "quantized", "_quantized")
_LIBRARY_SUFFIXES = ("_mm", "_mm_for_cpu", "_mm_v2")


def is_fusible(node: Node) -> bool:
    """Whether Inductor may generate the node's code into one kernel with its neighbours'."""
    from torch._inductor import config, lowering
    from torch.utils.flop_counter import flop_registry

    op = node.target
    if node.op != "call_function" or learns_a_size(node):
        return False
    if not isinstance(op, OpOverload):
        return op is call_of(node).target and (is_view(node) or is_scalar(node))
    if is_scalar(node):
        return True
    if op not in lowering.lowerings or op in lowering.fallbacks:
        return False
    if op.overloadpacket in flop_registry or collective_kind(node):
        return False
    if effect_of(node) & (Effect.COMMUNICATES | Effect.FENCE | Effect.BARRIER):
        return False
    if op.namespace in _LIBRARY_NAMESPACES or op._opname.endswith(_LIBRARY_SUFFIXES):
        return False
    if op is torch.ops.aten.cat.default:
        return len(call_of(node).named()["tensors"]) <= config.max_pointwise_cat_inputs
    # Inductor generates no code for complex or sparse tensors.
    values = [t for n in (node, *node.all_input_nodes) for t in tensors(n)]
    return is_view(node) or all(t.layout == torch.strided and not t.is_complex() for t in values)


def operands(node: Node) -> list[Node]:
    """The node's inputs, less those that only pin it behind other nodes."""
    call = call_of(node)
    if call.args is node.args:
        return node.all_input_nodes
    found: dict[Node, None] = {}
    map_arg((call.args, call.kwargs), found.setdefault)
    return list(found)


def tensors(node: Node) -> list[torch.Tensor]:
    """The example tensors among the node's results."""
    value = node.meta.get("val")
    values = value if isinstance(value, (list, tuple)) else (value,)
    return [item for item in values if isinstance(item, torch.Tensor)]


def guess_size(size: Any) -> int:
    """The size in the call being compiled. One that depends on data gets a guess in its range."""
    if (hint := size_hint(size)) is not None:
        return int(hint)
    env, expr = size.node.shape_env, size.node.expr
    known = known_symbols(env)
    values = {}
    for symbol in expr.free_symbols:
        bounds = env.var_to_range.get(symbol)
        guess = min(max(_UNKNOWN_SIZE, bounds.lower), bounds.upper) if bounds else _UNKNOWN_SIZE
        values[symbol] = known.get(symbol, guess)
    try:
        return max(0, int(expr.subs(values)))
    except (TypeError, ArithmeticError):
        return _UNKNOWN_SIZE


def flops(node: Node) -> int:
    """The node's floating-point operations by its formula, or 0 if it has none."""
    from torch.utils.flop_counter import flop_registry

    call = call_of(node)
    if not isinstance(call.target, OpOverload):
        return 0
    formula = flop_registry.get(call.target.overloadpacket)
    if formula is None and not call.target._opname.startswith("_scaled_dot_product"):
        return 0
    args, kwargs = map_arg((call.args, call.kwargs), lambda n: _shapes(n.meta.get("val")))
    try:
        if formula is not None:
            return int(formula(*args, **kwargs, out_val=_shapes(node.meta.get("val"))))
        named = call._replace(args=args, kwargs=kwargs).named()
        matmuls = 5 if "backward" in call.target._opname else 2
        return matmuls * 2 * math.prod(named["query"]) * named["key"][-2]
    except Exception:  # a formula that needs more than shapes; the node is costed by its bytes
        return 0


def _shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.Size(map(guess_size, value.shape))
    if isinstance(value, (list, tuple)):
        return tuple(map(_shapes, value))
    return guess_size(value) if isinstance(value, torch.SymInt) else value


def group_size(collective: Node) -> int | None:
    """The number of ranks in a collective, or None if its group is unknown to this process."""
    named = call_of(collective).named()
    if "group_size" in named:
        size = named["group_size"]
        return guess_size(size.meta["val"] if isinstance(size, Node) else size)
    if splits := named.get("output_split_sizes"):
        return len(splits)
    try:
        return ranks_in(named["group_name"])
    except (AttributeError, KeyError, RuntimeError, TypeError):
        return None


def ranks_in(group: Any) -> int:
    """The size of a process group, which a graph may give by its name."""
    if isinstance(group, str):
        group = torch.distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return group.size()
